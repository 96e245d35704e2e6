//! A local table that takes steps, and refuses those that the server would.
use super::publisher::{compute, parse, rename_input};
use plan::columns::LocalColumn;
use plan::{ColumnChange, OldValues};
use std::collections::BTreeMap;

#[derive(Clone, Debug)]
pub struct Column {
    pub shape: LocalColumn,
    pub sent_by: Vec<usize>,
    /// By the tenant whose row it is.
    pub values: BTreeMap<usize, String>,
}

#[derive(Clone, Debug, Default)]
pub struct Table {
    pub columns: Vec<Column>,
    /// The tenants that have a row.
    pub rows: Vec<usize>,
}

impl Table {
    pub fn find(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.shape.name == name)
    }

    pub fn column(&mut self, name: &str) -> &mut Column {
        self.columns.iter_mut().find(|column| column.shape.name == name).unwrap_or_else(|| panic!("no column {name}"))
    }

    pub fn value(&self, name: &str, tenant: usize) -> Option<String> {
        let column = self.find(name).unwrap_or_else(|| panic!("no column {name}"));
        match &column.shape.generated {
            Some(generated) => compute(generated, self.find(parse(generated).0).unwrap().values.get(&tenant)),
            None => column.values.get(&tenant).cloned(),
        }
    }

    fn require_unread(&self, name: &str) {
        let expressions = self.columns.iter().flat_map(|column| &column.shape.generated);
        assert!(expressions.into_iter().all(|generated| parse(generated).0 != name), "a generated column reads {name}");
    }

    fn require_input(&self, generated: &Option<String>) {
        for input in generated.iter().map(|generated| parse(generated).0) {
            assert!(self.find(input).is_some_and(|input| input.shape.generated.is_none()), "{input} cannot be read");
        }
    }

    pub fn take(&mut self, name: &str, change: &ColumnChange) {
        match change {
            ColumnChange::Add(column) => {
                assert!(self.find(name).is_none(), "column {name} exists");
                self.require_input(&column.generated);
                let missing = column.missing.as_ref().map(|array| array[1..array.len() - 1].to_owned());
                let values = self.rows.iter().filter_map(|&row| Some((row, missing.clone()?))).collect();
                let shape = LocalColumn {
                    name: name.into(),
                    type_name: column.type_name.clone(),
                    not_null: column.not_null,
                    has_default: column.default.is_some(),
                    has_missing: missing.is_some(),
                    generated: column.generated.clone(),
                    ..LocalColumn::default()
                };
                self.columns.push(Column { shape, values, sent_by: Vec::new() });
            }
            ColumnChange::Drop => {
                self.column(name);
                self.require_unread(name);
                self.columns.retain(|column| column.shape.name != name);
            }
            ColumnChange::Rename(to) => {
                assert!(self.find(to).is_none(), "column {to} exists");
                self.column(name).shape.name.clone_from(to);
                self.columns.iter_mut().for_each(|column| rename_input(&mut column.shape.generated, name, to));
            }
            ColumnChange::Retype(type_name, old_values) => {
                self.require_unread(name);
                let column = self.column(name);
                column.shape.type_name.clone_from(type_name);
                if *old_values == OldValues::Discard {
                    column.values.clear();
                }
            }
            ColumnChange::SetDefault(default) => {
                let shape = &mut self.column(name).shape;
                assert!(!shape.is_identity && shape.generated.is_none(), "{name} cannot have a default");
                shape.has_default = default.is_some();
            }
            ColumnChange::SetNotNull(_) => {
                assert!(self.rows.iter().all(|&row| self.value(name, row).is_some()), "{name} has NULL");
                self.column(name).shape.not_null = true;
            }
            ColumnChange::DropNotNull => {
                assert!(!self.column(name).shape.is_identity, "{name} is an identity");
                self.column(name).shape.not_null = false;
            }
            ColumnChange::AddIdentity(_) => {
                let shape = &mut self.column(name).shape;
                assert!(shape.not_null && !shape.is_identity, "{name} cannot become an identity");
                shape.is_identity = true;
                shape.has_default = false;
            }
            ColumnChange::SetIdentity(_) => assert!(self.column(name).shape.is_identity),
            ColumnChange::DropIdentity => self.column(name).shape.is_identity = false,
            ColumnChange::SetExpression(column) => {
                self.require_input(&column.generated);
                assert!(self.column(name).shape.generated.replace(column.generated.clone().unwrap()).is_some());
            }
            ColumnChange::DropExpression => {
                let values = self.rows.iter().filter_map(|&row| Some((row, self.value(name, row)?))).collect();
                let column = self.column(name);
                assert!(column.shape.generated.take().is_some(), "{name} is not generated");
                column.values = values;
            }
            ColumnChange::SetStorage(_) => {}
        }
    }
}
