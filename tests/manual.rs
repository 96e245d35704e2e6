//! Runs the SQL of the manual. A block's first line says where it runs, and one that names no server is not run.
use crate::*;

fn run(page: &str) {
    let t = link_with(&[
        ("wal_retrieve_retry_interval", "100ms"),
        ("shared_preload_libraries", "pg_receiver"),
        ("track_commit_timestamp", "on"),
    ]);
    t.source.run("CREATE TABLE orders(id serial PRIMARY KEY, total numeric); INSERT INTO orders(total) VALUES (5)");
    if !page.contains("CREATE PUBLICATION shop") {
        t.source.run("CREATE PUBLICATION shop FOR ALL TABLES");
    }
    if !["subscribe('shop'", "subscribe('sales'", "clone('shop'"].iter().any(|call| page.contains(call)) {
        t.copy.run(&format!("SELECT receiver.subscribe('shop', '{}', '{{shop}}')", t.source.conninfo));
        t.copy.run("SELECT receiver.wait('shop')");
    } else if page.contains("-- subscriber\nCREATE EXTENSION") {
        t.copy.run("DROP EXTENSION pg_receiver");
    }
    let blocks = page.split("```sql\n").skip(1).filter_map(|rest| rest.split("```").next());
    let mut count = 0;
    for (block, side) in blocks.filter_map(|block| {
        Some((
            block,
            [("-- publisher", &t.publisher), ("-- subscriber", &t.subscriber)]
                .into_iter()
                .find(|(mark, _)| block.starts_with(mark))?
                .1,
        ))
    }) {
        let sql =
            block.replace("host=db1 dbname=shop", &t.source.conninfo).replace("host=db2 dbname=shop", &t.copy.conninfo);
        std::fs::write(side.path("example.sql"), sql.replace("DATABASE shop", "DATABASE postgres")).unwrap();
        side.run("psql", &["-X", "-v", "ON_ERROR_STOP=1", "-f", "example.sql"]);
        count += 1;
    }
    assert!(count > 0);
    t.same(&["(SELECT id, total FROM orders)"]);
}

#[test]
fn the_examples_run() {
    // Each of its two starts is for an empty database.
    let readme = std::fs::read_to_string("../README.md").unwrap();
    let (whole, some_tables) = readme.split_once("### Some tables").unwrap();
    run(whole);
    run(some_tables);
    for page in [
        "docs/migration.md",
        "docs/whole-database.md",
        "docs/proof.md",
        "docs/schema-changes.md",
        "docs/conflicts.md",
        "docs/topologies.md",
        "docs/availability.md",
        "docs/monitoring.md",
    ] {
        println!("{page}");
        run(&std::fs::read_to_string(format!("../{page}")).unwrap());
    }
}
