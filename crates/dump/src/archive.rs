//! The table of contents of an archive in `pg_dump`'s custom format. With `--schema-only`, that is all of it.
use crate::CatalogId;

/// The minor versions of the format that `pg_dump` 14 to 18 write.
const VERSIONS: std::ops::RangeInclusive<u8> = 14..=16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Item {
    pub number: i64,
    pub id: CatalogId,
    pub kind: String,
    pub schema: String,
    pub name: String,
    pub owner: String,
    pub definition: String,
    pub drop: String,
    /// The numbers of the items that it depends on.
    pub needs: Vec<i64>,
}

struct Reader<'a> {
    rest: &'a [u8],
    integer_size: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..count)
    }

    /// A sign byte, and then the magnitude from its low end.
    fn integer(&mut self) -> Option<i64> {
        let (sign, magnitude) = self.take(1 + self.integer_size)?.split_first()?;
        let value = magnitude.iter().rev().fold(0, |value: i64, &byte| value << 8 | i64::from(byte));
        Some(if *sign == 0 { value } else { -value })
    }

    /// A null string, whose length is negative, reads as an empty one.
    fn string(&mut self) -> Option<&'a [u8]> {
        let length = self.integer()?;
        self.take(usize::try_from(length).unwrap_or(0))
    }

    fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
        str::from_utf8(digits).ok()?.parse().ok()
    }

    fn item(&mut self, version: u8, decode: fn(&[u8]) -> String) -> Option<Item> {
        let number = self.integer()?;
        let _has_data = self.integer()?;
        let id = CatalogId { class: Self::number(self.string()?)?, oid: Self::number(self.string()?)? };
        let name = decode(self.string()?);
        let kind = decode(self.string()?);
        let _section = self.integer()?;
        let definition = decode(self.string()?);
        let drop = decode(self.string()?);
        let _copy_statement = self.string()?;
        let schema = decode(self.string()?);
        let _tablespace = self.string()?;
        let _access_method = self.string()?;
        if version >= 16 {
            let _relkind = self.integer()?;
        }
        let owner = decode(self.string()?);
        let _with_oids = self.string()?;
        let mut needs = Vec::new();
        while let digits @ [_, ..] = self.string()? {
            needs.push(Self::number(digits)?);
        }
        Some(Item { number, id, kind, schema, name, owner, definition, drop, needs })
    }
}

/// The items, in an order in which they can be made. `None` if this is no archive of a known version.
pub fn read(bytes: &[u8], decode: fn(&[u8]) -> String) -> Option<Vec<Item>> {
    let (&[1, version, _, integer_size @ 1..=4, offset_size, _format], rest) =
        bytes.strip_prefix(b"PGDMP")?.split_first_chunk()?
    else {
        return None;
    };
    if !VERSIONS.contains(&version) {
        return None;
    }
    let mut reader = Reader { rest, integer_size: integer_size.into() };
    let _compression = reader.take(if version >= 15 { 1 } else { 1 + reader.integer_size })?;
    let _time = reader.take(7 * (1 + reader.integer_size))?;
    let _database_and_versions = (reader.string()?, reader.string()?, reader.string()?);
    let mut items = Vec::new();
    for _ in 0..reader.integer()? {
        items.push(reader.item(version, decode)?);
        let _place_of_data = reader.take(1 + usize::from(offset_size))?;
    }
    Some(items)
}
