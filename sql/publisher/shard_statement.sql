-- Runs on a shard. A row that is inserted into the view is run as a statement, with the rights of whoever inserts it.
DO $do$
BEGIN
    IF to_regclass($name$@schema@.pg_receiver_statement$name$) IS NULL THEN
        CREATE VIEW @schema@.pg_receiver_statement AS SELECT NULL::text AS statement WHERE false;
        CREATE OR REPLACE FUNCTION @schema@.pg_receiver_statement() RETURNS trigger LANGUAGE plpgsql SET lock_timeout = '5s'
            AS 'BEGIN EXECUTE new.statement; RETURN new; END';
        CREATE TRIGGER run INSTEAD OF INSERT ON @schema@.pg_receiver_statement FOR EACH ROW EXECUTE FUNCTION @schema@.pg_receiver_statement();
    END IF;
END
$do$
