//! One tenant's table, and the migrations that versions 14 to 18 allow on it.
use description::Attribute;
use fastrand::Rng;
use std::collections::BTreeMap;

const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
const TYPES: [(&str, u32); 6] =
    [("smallint", 21), ("integer", 23), ("bigint", 20), ("text", 25), ("character(4)", 1042), ("character(8)", 1042)];

#[derive(Clone)]
pub struct Publisher {
    pub tenant: usize,
    pub columns: Vec<Attribute>,
    /// By number, the stored values of its one row. Each says whose it is, so that one in the wrong place is seen.
    pub values: BTreeMap<i32, String>,
    pub last_number: i32,
    /// Moves when stored values are computed anew.
    pub file: u32,
}

/// The column that an expression reads, and the rest of it.
pub fn parse(generated: &str) -> (&str, &str) {
    let (input, rest) = generated[1..].split_once(' ').unwrap();
    (input.trim_matches('"'), rest)
}

pub fn compute(generated: &str, input: Option<&String>) -> Option<String> {
    Some(format!("({} {}", input?, parse(generated).1.rsplit_once(' ').unwrap().0))
}

pub fn rename_input(generated: &mut Option<String>, from: &str, to: &str) {
    if let Some(text) = generated.as_mut().filter(|text| parse(text).0 == from) {
        *text = format!("({to} {}", parse(text).1);
    }
}

impl Publisher {
    pub fn new(tenant: usize) -> Publisher {
        let mut table = Publisher { tenant, columns: Vec::new(), values: BTreeMap::new(), last_number: 0, file: 0 };
        for name in &NAMES[..3] {
            let column = table.add(name, TYPES[1]);
            column.not_null = *name == "a";
            table.write(table.last_number);
        }
        table
    }

    fn add(&mut self, name: &str, (type_name, type_oid): (&str, u32)) -> &mut Attribute {
        self.last_number += 1;
        let number = self.last_number;
        self.columns.push(Attribute {
            number,
            name: name.into(),
            type_name: type_name.into(),
            type_oid,
            ..Attribute::default()
        });
        self.columns.last_mut().unwrap()
    }

    fn write(&mut self, number: i32) {
        self.values.insert(number, format!("{}.{number}", self.tenant));
    }

    /// An UPDATE of every stored column.
    pub fn write_all(&mut self) {
        for column in self.columns.clone().iter().filter(|column| column.generated.is_none()) {
            self.write(column.number);
        }
    }

    pub fn value(&self, column: &Attribute) -> Option<String> {
        let Some(generated) = &column.generated else { return self.values.get(&column.number).cloned() };
        let input = self.columns.iter().find(|input| input.name == parse(generated).0).unwrap();
        compute(generated, self.values.get(&input.number))
    }

    fn is_read(&self, name: &str) -> bool {
        self.columns.iter().flat_map(|column| &column.generated).any(|generated| parse(generated).0 == name)
    }

    fn expression(&self, rng: &mut Rng, storage: &str) -> String {
        let inputs: Vec<&Attribute> = self.columns.iter().filter(|column| column.generated.is_none()).collect();
        format!("({} * {}) {storage}", inputs[rng.usize(..inputs.len())].name, rng.u8(2..5))
    }

    fn rename(&mut self, from: &str, to: &str) {
        for column in &mut self.columns {
            rename_input(&mut column.generated, from, to);
            if column.name == from {
                column.name = to.into();
            }
        }
    }

    /// One command, or none if the one that is drawn would be refused. The column `fixed` keeps its name.
    pub fn migrate(&mut self, rng: &mut Rng, fixed: &str) {
        let at = rng.usize(..self.columns.len());
        let old = self.columns[at].clone();
        let free = rng.choice(NAMES).filter(|name| self.columns.iter().all(|column| column.name != *name));
        let is_plain = old.generated.is_none() && old.identity.is_none();
        let is_stored = old.generated.as_ref().is_some_and(|generated| generated.ends_with("STORED"));
        match (rng.u8(..13), free) {
            (0, Some(name)) => drop(self.add(name, rng.choice(TYPES).unwrap())),
            (1, Some(name)) => {
                let value = format!("{}.{}", self.tenant, self.last_number + 1);
                let column = self.add(name, rng.choice(TYPES).unwrap());
                column.not_null = rng.bool();
                column.missing = Some(format!("{{{value}}}"));
                column.default = Some(value);
                self.write(self.last_number);
            }
            (2, Some(name)) => {
                let storage = rng.choice(["STORED", "VIRTUAL"]).unwrap();
                let generated = self.expression(rng, storage);
                self.add(name, TYPES[2]).generated = Some(generated);
                self.file += 1;
            }
            (3 | 4, Some(name)) if old.name != fixed => self.rename(&old.name, name),
            (3 | 4, None) => {
                let other = self.columns[rng.usize(..self.columns.len())].name.clone();
                if ![&old.name, &other].contains(&&fixed.to_owned()) && other != old.name {
                    self.rename(&old.name, "passing");
                    self.rename(&other, &old.name);
                    self.rename("passing", &other);
                }
            }
            // With CASCADE.
            (5, _) if old.name != fixed => {
                let reads_it =
                    |column: &Attribute| column.generated.as_ref().is_some_and(|text| parse(text).0 == old.name);
                self.columns.retain(|column| column.number != old.number && !reads_it(column));
            }
            (6, _) if is_plain && !self.is_read(&old.name) => {
                let (type_name, type_oid) = rng.choice(TYPES).unwrap();
                self.columns[at].type_name = type_name.into();
                self.columns[at].type_oid = type_oid;
            }
            (7, _) if is_plain && self.values.contains_key(&old.number) => self.columns[at].not_null ^= true,
            (8, _) if is_plain => self.columns[at].default = rng.bool().then(|| rng.u8(..).to_string()),
            (9, _) if old.generated.is_none() && old.not_null && old.default.is_none() => {
                self.columns[at].identity =
                    rng.choice([None, Some("ALWAYS".into()), Some("BY DEFAULT".into())]).unwrap()
            }
            (10, _) if is_stored => {
                self.values.extend(self.value(&old).map(|value| (old.number, value)));
                self.columns[at].generated = None;
            }
            (11, _) if old.generated.is_some() => {
                self.columns[at].generated = Some(self.expression(rng, if is_stored { "STORED" } else { "VIRTUAL" }));
                self.file += 1;
            }
            _ => {}
        }
    }
}
