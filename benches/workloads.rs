//! Backlogs to drain.
use rig::{Cluster, Db};

pub enum Step {
    Sql(String),
    Pgbench(String),
}

/// What keeps the built-in worker from going faster.
#[derive(Clone, Copy, PartialEq)]
pub enum Limit {
    /// Or the cost of a transaction, which is of the same order.
    Sender,
    Subscriber,
    /// The subscriber starts with none of its tables in memory.
    Disk,
}

pub struct Workload {
    pub name: &'static str,
    /// Run on every side.
    pub setup: Vec<Step>,
    /// Run on the publisher while the subscribers are stopped.
    pub load: Vec<Step>,
    pub limit: Limit,
}

impl Workload {
    pub fn has_identity_full(&self) -> bool {
        self.setup.iter().any(|step| matches!(step, Step::Sql(sql) if sql == IDENTITY_FULL))
    }
}

pub fn run(steps: &[Step], cluster: &Cluster, db: &Db) {
    for step in steps {
        match step {
            Step::Sql(sql) => db.run(sql),
            Step::Pgbench(arguments) => {
                drop(cluster.run("pgbench", &arguments.split(' ').chain([db.conninfo.as_str()]).collect::<Vec<_>>()))
            }
        }
    }
}

pub fn each(count: usize, body: &str) -> String {
    format!("DO $$ BEGIN FOR g IN 1::bigint..{count} LOOP {body}; COMMIT; END LOOP; END $$")
}

pub const SALES: &str = "CREATE TABLE sales(id bigint PRIMARY KEY, buyer int NOT NULL, total numeric(12, 2), state text, code text, at timestamptz)";
pub const SALE: &str =
    "g, g::bigint * 7919 % 100000, g % 9999 / 7.0, 'new', md5(g::text), timestamptz '2026-01-01' + g * interval '1 s'";

const SHOP: &str = "CREATE TABLE customers(id int PRIMARY KEY, name text, balance numeric(12, 2)); CREATE INDEX ON customers (name);
    CREATE TABLE stock(id int PRIMARY KEY, on_hand int, label text);
    CREATE TABLE orders(id bigint PRIMARY KEY, customer int REFERENCES customers, state text, at timestamptz);
    CREATE INDEX ON orders (customer, at); CREATE INDEX ON orders (state);
    CREATE TABLE lines(id bigint PRIMARY KEY, of_order bigint REFERENCES orders, item int REFERENCES stock, amount numeric(12, 2));
    CREATE INDEX ON lines (of_order); CREATE INDEX ON lines (item); CREATE TABLE to_ship(id bigint PRIMARY KEY REFERENCES orders, note text);
    INSERT INTO customers SELECT g, md5(g::text), 0 FROM generate_series(1, 30000) g;
    INSERT INTO stock SELECT g, 1000, md5(g::text) FROM generate_series(1, 50000) g";
/// Takes an order of five lines, and ships an earlier one.
const ORDER: &str = "INSERT INTO orders VALUES (g, g::bigint * 7919 % 30000 + 1, 'new', timestamptz '2026-01-01' + g * interval '1 s');
    INSERT INTO lines SELECT g * 5 + l, g, (g * 5 + l)::bigint * 104729 % 50000 + 1, l * 1.5 FROM generate_series(0, 4) l;
    UPDATE stock SET on_hand = on_hand - 1 WHERE id = ANY (ARRAY(SELECT (g * 5 + l)::bigint * 104729 % 50000 + 1 FROM generate_series(0, 4) l));
    UPDATE customers SET balance = balance + 15 WHERE id = g::bigint * 7919 % 30000 + 1; INSERT INTO to_ship VALUES (g);
    DELETE FROM to_ship WHERE id = g - 1000; UPDATE orders SET state = 'shipped' WHERE id = g - 1000";

const IDENTITY_FULL: &str = "ALTER TABLE sales REPLICA IDENTITY FULL";

pub fn fill(rows: usize) -> String {
    format!("INSERT INTO sales SELECT {SALE} FROM generate_series(1::bigint, {rows}) g")
}

pub fn all(n: usize) -> Vec<Workload> {
    let workload = |name, setup: &[&str], load: String| Workload {
        name,
        setup: setup.iter().map(|sql| Step::Sql((*sql).into())).collect(),
        load: vec![Step::Sql(load)],
        limit: Limit::Sender,
    };
    let hard = |limit, name, setup: &[&str], load: String| Workload { limit, ..workload(name, setup, load) };
    let insert = format!("INSERT INTO sales VALUES ({SALE})");
    let scatter = |rows: usize, set: &str| format!("UPDATE sales SET {set} WHERE id = g::bigint * 104729 % {rows} + 1");
    let indexes = ["buyer", "total", "state, at", "at", "buyer, at"]
        .map(|columns| format!("CREATE INDEX ON sales ({columns});"))
        .concat()
        + "CREATE UNIQUE INDEX ON sales (code)";
    let many = |count: usize, statement: &str| {
        format!("DO $$ BEGIN FOR t IN 0..{count} - 1 LOOP EXECUTE format('{statement}', t); END LOOP; END $$")
    };
    let document = "(SELECT jsonb_object_agg(k, md5((k * g)::text)) FROM generate_series(1, 150) k)";
    let large = 10 * n;
    let visitors = 15 * n;
    let visits: [&str; 3] = [
        &format!(
            "CREATE TABLE visits AS SELECT md5(g::text)::uuid id, g n, repeat('v', 60) page FROM generate_series(1::bigint, {visitors}) g"
        ),
        "ALTER TABLE visits ADD PRIMARY KEY (id)",
        "VACUUM ANALYZE",
    ];
    let checked = "ALTER TABLE sales ADD CHECK (total >= 0), ADD UNIQUE (code); CREATE INDEX ON sales (total)";
    vec![
        Workload {
            name: "pgbench",
            setup: vec![Step::Pgbench("-i -q -s 10".into())],
            load: vec![Step::Pgbench(format!("-n -M prepared -c 2 -t {}", n / 16))],
            limit: Limit::Sender,
        },
        workload("small-inserts", &[SALES], each(n, &insert)),
        workload("bulk-insert", &[SALES], fill(2 * n)),
        workload("scattered-updates", &[SALES, &fill(n), "VACUUM ANALYZE"], each(n, &scatter(n, "state = 'paid'"))),
        workload(
            "hot-rows",
            &[SALES, &fill(1000), "VACUUM ANALYZE"],
            each(n, "UPDATE sales SET total = total + 1 WHERE id = g % 1000 + 1"),
        ),
        workload("bulk-delete", &[SALES, &fill(n), "VACUUM ANALYZE"], "DELETE FROM sales".into()),
        workload("order-entry", &[SHOP, "VACUUM ANALYZE"], each(n / 10, ORDER)),
        workload("seven-indexes", &[SALES, &indexes], each(n / 2, &insert)),
        workload(
            "wide-jsonb",
            &["CREATE TABLE docs(id int PRIMARY KEY, seen int, body jsonb)"],
            each(
                n / 50,
                &format!("INSERT INTO docs VALUES (g, 0, {document}); UPDATE docs SET seen = g WHERE id = g / 2"),
            ),
        ),
        workload(
            "uuid-keys",
            &["CREATE TABLE events(id uuid PRIMARY KEY, n bigint)"],
            each(n, "INSERT INTO events VALUES (md5(g::text)::uuid, g)"),
        ),
        workload(
            "500-tables",
            &[&many(500, "CREATE TABLE t%s(id int PRIMARY KEY, v text)")],
            each(n / 2, "EXECUTE format('INSERT INTO t%s VALUES ($1, $1)', g % 500) USING g"),
        ),
        workload(
            "100-partitions",
            &[
                &format!("{SALES} PARTITION BY HASH (id)"),
                &many(100, "CREATE TABLE p%1$s PARTITION OF sales FOR VALUES WITH (MODULUS 100, REMAINDER %1$s)"),
            ],
            each(n / 2, &insert),
        ),
        workload(
            "identity-full",
            &[SALES, IDENTITY_FULL, &fill(n / 2), "VACUUM ANALYZE"],
            each(n / 2, &scatter(n / 2, "state = 'paid'")),
        ),
        workload(
            "large-table",
            &[SALES, &fill(large), "VACUUM ANALYZE"],
            each(n / 2, &scatter(large, "state = 'paid'")),
        ),
        hard(
            Limit::Disk,
            "cold-updates",
            &visits,
            each(
                n / 20,
                &format!("UPDATE visits SET n = -g WHERE id = md5((g::bigint * 104729 % {visitors} + 1)::text)::uuid"),
            ),
        ),
        hard(
            Limit::Disk,
            "cold-inserts",
            &visits,
            each(n / 20, "INSERT INTO visits VALUES (md5('new' || g)::uuid, g, '')"),
        ),
        hard(
            Limit::Subscriber,
            "indexed-updates",
            &[SALES, &fill(n), &indexes, "VACUUM ANALYZE"],
            each(n / 4, &scatter(n, "state = 'paid', at = at + interval '1 day'")),
        ),
        hard(
            Limit::Subscriber,
            "checked-hot-rows",
            &[SALES, checked, &fill(1000), "VACUUM ANALYZE"],
            each(n / 2, "UPDATE sales SET total = total + 1 WHERE id = g % 1000 + 1"),
        ),
        hard(
            Limit::Subscriber,
            "keyless-updates",
            &[&SALES.replace(" PRIMARY KEY", ""), IDENTITY_FULL, &fill(n / 4), "VACUUM ANALYZE"],
            "UPDATE sales SET state = 'paid' WHERE id % 25 = 0".into(),
        ),
    ]
}
