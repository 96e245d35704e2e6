//! Whether two databases sort and classify text alike. If not, the same rows give other answers, and a unique index
//! on `lower(name)` lets in other rows.
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::text::literal;
use crate::pg::{spi, xact};
use crate::row::record;

const QUERY: &str = include_str!("../../sql/publisher/locale.sql");

record! {
    struct Locale {
        database: String,
        encoding: String,
        /// As `pg_database.datlocprovider`.
        provider: String,
        collate: String,
        ctype: String,
        /// For the providers other than libc.
        locale: String,
        rules: Option<String>,
    }
}

/// The error that refuses a clone, if the locales differ.
pub fn difference(publisher: &mut Connection) -> Result<Option<Error>> {
    let there: Locale = publisher.one(QUERY, &[])?.read()?;
    let here: Locale = spi::one(QUERY, &[])?.read()?;
    if there.order() == here.order() && there.classes() == here.classes() || there.is_respelled_as(&here) {
        return Ok(None);
    }
    Ok(Some(Error::setup(
        format!(
            "the database has the locale {} on the publisher and {} here, so text sorts, compares or changes case in another way",
            there.options(),
            here.options()
        ),
        format!(
            "CREATE DATABASE {} TEMPLATE template0 ENCODING {} {};  -- here, and use that database",
            there.database,
            literal(&there.encoding),
            there.options()
        ),
    )))
}

/// A libc locale without its encoding, which changes no answer but for `C`.
fn language(locale: &str) -> String {
    let locale = locale.to_lowercase().replace("posix", "c");
    match locale.split_once('.') {
        Some(("c", _)) => "c.utf8".into(),
        Some((language, rest)) => format!("{language}{}", rest.find('@').map_or("", |at| &rest[at..])),
        None => locale,
    }
}

impl Locale {
    fn order(&self) -> String {
        match self.provider.as_str() {
            "i" => format!("icu {} {:?}", self.locale, self.rules),
            // Code points are in the order of their bytes.
            "b" => "c".into(),
            _ => language(&self.collate).replace("c.utf8", "c"),
        }
    }

    fn classes(&self) -> String {
        match self.provider.as_str() {
            "b" if self.locale == "C" => "c".into(),
            "c" => language(&self.ctype),
            provider => format!("{provider} {}", self.locale),
        }
    }

    /// From version 16 an ICU locale is stored as a language tag: `en-US` for `en_US`.
    fn is_respelled_as(&self, here: &Locale) -> bool {
        let respell = || {
            spi::dynamic(
                &format!("CREATE COLLATION receiver.rehearsal (PROVIDER = icu, LOCALE = {})", literal(&self.locale)),
                &[],
            )?;
            let sql = "SELECT coalesce(to_jsonb(c)->>'colllocale', to_jsonb(c)->>'colliculocale') FROM pg_collation c
                WHERE oid = to_regcollation('receiver.rehearsal')";
            spi::one(sql, &[])?.value::<String>()
        };
        [self, here].iter().all(|side| side.provider == "i")
            && self.rules == here.rules
            && xact::without_keeping_locks(respell).is_ok_and(|locale| locale == here.locale)
    }

    /// As CREATE DATABASE takes them.
    fn options(&self) -> String {
        let libc = format!("LC_COLLATE {} LC_CTYPE {}", literal(&self.collate), literal(&self.ctype));
        let rules = self.rules.as_ref().map(|rules| format!(" ICU_RULES {}", literal(rules))).unwrap_or_default();
        match self.provider.as_str() {
            "i" => format!("LOCALE_PROVIDER icu ICU_LOCALE {}{rules} {libc}", literal(&self.locale)),
            "b" => format!("LOCALE_PROVIDER builtin BUILTIN_LOCALE {} {libc}", literal(&self.locale)),
            _ if crate::pg::version::MAJOR >= 15 => format!("LOCALE_PROVIDER libc {libc}"),
            _ => libc,
        }
    }
}
