-- Runs on both servers. The database's name and locale, as src/database/locale.rs reads them.
SELECT quote_ident(datname), pg_encoding_to_char(encoding), coalesce(fields->>'datlocprovider', 'c'), datcollate, datctype,
       coalesce(fields->>'datlocale', fields->>'daticulocale'), fields->>'daticurules'
FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()
