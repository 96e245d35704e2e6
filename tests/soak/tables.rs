//! The shapes of tables, their mappings, and the changes to their schemas.
use fastrand::Rng;
use rig::Db;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    IntegerKey,
    CompositeKey,
    UuidKey,
    IdentityIndex,
    Generated,
    Keyless,
    Partitioned,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mapping {
    None,
    Renamed,
    Tenant,
    Masked,
    SoftDelete,
    History,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub name: String,
    shape: Shape,
    mapping: Mapping,
    has_ordinary_owner: bool,
    /// The columns that have been added, and how many names have been used.
    added: Vec<String>,
    names: usize,
    /// It keeps old rows, so a comparison rather than a copy has brought the values of a new column.
    pub is_mended_by_comparison: bool,
}

impl Table {
    pub fn draw(number: usize, random: &mut Rng) -> Table {
        use Shape::*;
        let shape =
            random.choice([IntegerKey, CompositeKey, UuidKey, IdentityIndex, Generated, Keyless, Partitioned]).unwrap();
        Table {
            name: format!("t{number}"),
            shape,
            mapping: Mapping::None,
            has_ordinary_owner: random.bool(),
            added: Vec::new(),
            names: 0,
            is_mended_by_comparison: false,
        }
    }

    pub fn mapped(self, random: &mut Rng) -> Table {
        use Mapping::*;
        let choices: &[Mapping] = match self.shape {
            Shape::Partitioned => &[None],
            Shape::Keyless => &[None, None, Renamed, Tenant],
            _ => &[None, None, Renamed, Tenant, Masked, SoftDelete, History],
        };
        Table { mapping: *random.choice(choices).unwrap(), ..self }
    }

    pub fn creation(&self) -> String {
        let name = &self.name;
        let (columns, rest) = match self.shape {
            Shape::IntegerKey => (", PRIMARY KEY (id)", String::new()),
            Shape::CompositeKey => {
                (", tag text DEFAULT 'a', PRIMARY KEY (tag, id)", format!("; CREATE INDEX ON {name} (n)"))
            }
            Shape::UuidKey => (", key uuid PRIMARY KEY DEFAULT gen_random_uuid(), UNIQUE (id)", String::new()),
            Shape::IdentityIndex => (
                "",
                format!(
                    "; CREATE UNIQUE INDEX {name}_id ON {name} (id); ALTER TABLE {name} REPLICA IDENTITY USING INDEX {name}_id"
                ),
            ),
            Shape::Generated => {
                (", twice bigint GENERATED ALWAYS AS (id * 2) STORED, PRIMARY KEY (id), CHECK (n >= 0)", String::new())
            }
            Shape::Keyless => ("", format!("; ALTER TABLE {name} REPLICA IDENTITY FULL")),
            Shape::Partitioned => (
                ", PRIMARY KEY (id)",
                format!(
                    " PARTITION BY RANGE (id); CREATE TABLE {name}_low PARTITION OF {name} FOR VALUES FROM (0) TO (150); CREATE TABLE {name}_high PARTITION OF {name} DEFAULT"
                ),
            ),
        };
        let owner = if self.has_ordinary_owner { "app" } else { "postgres" };
        format!(
            "CREATE TABLE {name} (id int NOT NULL, n int NOT NULL DEFAULT 0, body text, secret text DEFAULT 'hidden'{columns}){rest};
             ALTER TABLE {name} OWNER TO {owner}; INSERT INTO {name} (id) SELECT generate_series(1, 200)"
        )
    }

    pub fn local_name(&self) -> String {
        if self.mapping == Mapping::Renamed { format!("elsewhere.{}", self.name) } else { self.name.clone() }
    }

    pub fn map_arguments(&self) -> Option<String> {
        let rest = match self.mapping {
            Mapping::None => return None,
            Mapping::Renamed => "",
            Mapping::Tenant => r#", columns => '{"tenant": "7"}'"#,
            Mapping::Masked => r#", columns => '{"secret": "md5(secret)"}'"#,
            Mapping::SoftDelete => ", mode => 'soft_delete'",
            Mapping::History => ", mode => 'history'",
        };
        Some(format!("'{}', '{}'{rest}", self.name, self.local_name()))
    }

    /// Two queries that give the same rows, on the publisher and on the subscriber.
    pub fn rows(&self, source: &Db) -> [String; 2] {
        let columns = source.one(&format!(
            "SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = '{}'::regclass AND attnum > 0 AND NOT attisdropped",
            self.name
        ));
        let published =
            if self.mapping == Mapping::Masked { columns.replace("secret", "md5(secret)") } else { columns.clone() };
        let is_current = match self.mapping {
            Mapping::Tenant => "tenant = 7",
            Mapping::SoftDelete => "_deleted_at IS NULL",
            Mapping::History => "_valid_to IS NULL",
            _ => "true",
        };
        [
            format!("(SELECT {published} FROM {})", self.name),
            format!("(SELECT {columns} FROM {} WHERE {is_current})", self.local_name()),
        ]
    }

    pub fn alteration(&mut self, random: &mut Rng) -> String {
        self.names += 1;
        let name = &self.name;
        let column = format!("c{}", self.names);
        match (random.u8(..8), self.added.last().cloned()) {
            (0, _) => format!("ALTER TABLE {name} ALTER n TYPE bigint"),
            (1, _) => format!("CREATE INDEX ON {name} (n, id)"),
            (2, _) => format!("VACUUM FULL {name}"),
            (3, Some(last)) => {
                self.added.pop();
                format!("ALTER TABLE {name} DROP {last}")
            }
            (4 | 5, Some(last)) => {
                self.added.pop();
                self.added.push(column.clone());
                format!("ALTER TABLE {name} RENAME {last} TO {column}")
            }
            _ => {
                self.added.push(column.clone());
                let definition = random.choice(["text", "int DEFAULT 5", "float8 DEFAULT random()"]).unwrap();
                let keeps_old_rows = matches!(self.mapping, Mapping::SoftDelete | Mapping::History);
                self.is_mended_by_comparison |= keeps_old_rows && definition.ends_with("random()");
                format!("ALTER TABLE {name} ADD {column} {definition}")
            }
        }
    }
}
