//! What a step has found: a table for people, or JSON for scripts.
use crate::libpq::{Row, text};
use serde_json::Value;
use std::io::{self, Write};

pub struct Report {
    /// Those of the table, after `database`. JSON has every key of a row.
    columns: &'static [&'static str],
    rows: Vec<Row>,
    pub is_well: bool,
    /// The last line for people. With JSON it goes to the error stream.
    pub summary: String,
}

impl Report {
    pub fn new(columns: &'static [&'static str]) -> Report {
        Report { columns, rows: Vec::new(), is_well: true, summary: String::new() }
    }

    /// With no database, the row is about the servers.
    pub fn add(&mut self, database: Option<&str>, mut row: Row) {
        row.insert("database".into(), database.into());
        for column in self.columns {
            row.entry(*column).or_insert(Value::Null);
        }
        self.rows.push(row);
    }

    pub fn note(&mut self, database: Option<&str>, cells: &[(&str, &str)]) {
        self.add(database, cells.iter().map(|&(column, value)| (column.to_owned(), value.into())).collect())
    }

    pub fn fail(&mut self, database: Option<&str>, cells: &[(&str, &str)]) {
        self.is_well = false;
        self.note(database, cells)
    }

    pub fn print(&self, as_json: bool) -> io::Result<()> {
        let mut out = io::stdout().lock();
        if as_json {
            if !self.is_well && !self.summary.is_empty() {
                eprintln!("{}", self.summary);
            }
            return writeln!(out, "{}", serde_json::to_string_pretty(&self.rows)?);
        }
        write!(out, "{}", self.table())?;
        if self.summary.is_empty() { Ok(()) } else { writeln!(out, "{}", self.summary) }
    }

    /// Long texts stand under their rows, so that the table fits a terminal.
    fn table(&self) -> String {
        const WIDEST: usize = 40;
        let is_used = |column: &&str| self.rows.iter().any(|row| !text(row, column).is_empty());
        let width =
            |column: &str| self.rows.iter().map(|row| text(row, column).chars().count()).fold(column.len(), usize::max);
        let used = ["database"].iter().chain(self.columns).copied().filter(is_used);
        let (short, long): (Vec<&str>, Vec<&str>) =
            used.partition(|column| width(column) <= WIDEST || *column == "database");
        let line = |cell: &dyn Fn(&str) -> String| {
            let cells: String = short.iter().map(|column| format!("{:1$}  ", cell(column), width(column))).collect();
            format!("{}\n", cells.trim_end())
        };
        let mut table = if self.rows.is_empty() { String::new() } else { line(&str::to_uppercase) };
        for row in &self.rows {
            table += &line(&|column| text(row, column));
            for column in long.iter().filter(|column| !text(row, column).is_empty()) {
                table += &format!("    {column}: {}\n", text(row, column).replace('\n', "\n      "));
            }
        }
        table
    }
}
