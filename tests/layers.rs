//! Imports point one way.
use std::path::Path;

fn text_of(path: &Path) -> String {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| text_of(&entry.unwrap().path())).collect(),
        Err(_) => std::fs::read_to_string(path.with_extension("rs")).unwrap(),
    }
}

#[test]
fn a_module_imports_only_those_below_it() {
    let root = std::fs::read_to_string("../src/lib.rs").unwrap();
    let modules: Vec<&str> = root.lines().filter_map(|line| line.strip_prefix("mod ")?.split(';').next()).collect();
    assert!(modules.len() > 15);
    for (at, module) in modules.iter().enumerate() {
        for path in text_of(&Path::new("../src").join(module)).split("crate::").skip(1) {
            let names = match path.strip_prefix('{') {
                Some(list) => list.split('}').next().unwrap(),
                None => path.split(|next: char| !next.is_alphabetic()).next().unwrap(),
            };
            for name in names.split(',').map(str::trim) {
                assert!(!modules[..at].contains(&name), "{module} imports {name}");
            }
        }
    }
}
