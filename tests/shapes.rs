//! Tables of seeded random shapes, for the differential test.
use fastrand::Rng;

/// What both subscribers need before their tables.
pub const HELPERS: &str = "CREATE TABLE seen(i serial, what text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.seen(what) VALUES (concat_ws(' ', TG_TABLE_NAME, TG_NAME, TG_OP, md5(OLD::text), md5(NEW::text))); RETURN NULL; END $$;
    CREATE FUNCTION count_writes() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.mine = NEW.mine + 1; RETURN NEW; END'";
/// A server that was built without ICU gets one that is not blind to case after all.
pub const COLLATION: &str =
    "DO $$ BEGIN CREATE COLLATION any_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
    EXCEPTION WHEN feature_not_supported THEN CREATE COLLATION any_case FROM \"C\"; END $$";

/// A table with the columns `id`, `n`, `word` and `body`.
pub struct Shape {
    pub name: String,
    pub there: String,
    pub here: String,
    /// Values for `word`.
    pub words: [&'static str; 3],
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

pub fn draw(random: &mut Rng, name: String) -> Shape {
    let key = pick(random, &[Some("id"), Some("id"), Some("word, id"), Some("n, id"), None]);
    let collation = pick(random, &["", " COLLATE \"C\"", " COLLATE any_case"]);
    let mut columns = vec!["id int".into(), "n int".into(), format!("word text{collation}"), "body text".to_owned()];
    let mut local = Vec::<String>::new();
    // The built-in worker cannot find a whole row in a table that has a column more.
    let has_own_column = key.is_some() && random.bool();
    if has_own_column {
        local.push("mine int DEFAULT 3".into());
    }
    let inputs = ["7", "n * 2", "length(body)", if has_own_column { "mine + 1" } else { "id" }];
    let generated = random.bool().then(|| pick(random, &inputs));
    if let Some(expression) = generated {
        // From version 18, a whole row that is the identity cannot have a column that is not sent.
        let is_on_both_sides = key.is_some() && !expression.contains("mine") && random.bool();
        let side = if is_on_both_sides { &mut columns } else { &mut local };
        side.push(format!("made int GENERATED ALWAYS AS ({expression}) STORED"));
    }
    let constraints: Vec<String> = key.iter().map(|key| format!("PRIMARY KEY ({key})")).collect();
    let mut there = format!("CREATE TABLE {name}({})", [&columns[..], &constraints].concat().join(", "));
    let second_unique = pick(random, &[None, None, Some("(n)"), Some("((n / 2)) WHERE body IS NULL")]);
    if let Some(index) = second_unique {
        there += &format!("; CREATE UNIQUE INDEX ON {name} {index}");
    }
    if key.is_none() {
        there += &format!("; ALTER TABLE {name} REPLICA IDENTITY FULL");
    }

    local.extend(columns);
    random.shuffle(&mut local);
    local.extend(constraints);
    local.extend(pick(random, &[None, Some("CHECK (n >= 0)"), Some("CHECK (length(body) <> 1)")]).map(String::from));
    let partitioning = pick(random, &[
        "",
        "",
        " PARTITION BY HASH (id); CREATE TABLE @_0 PARTITION OF @ FOR VALUES WITH (MODULUS 2, REMAINDER 0);
        CREATE TABLE @_1 PARTITION OF @ FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
        " PARTITION BY RANGE (id); CREATE TABLE @_0 PARTITION OF @ FOR VALUES FROM (0) TO (6) PARTITION BY LIST (id);
        CREATE TABLE @_1 PARTITION OF @ DEFAULT; CREATE TABLE @_2 PARTITION OF @_0 FOR VALUES IN (1, 4); CREATE TABLE @_3 PARTITION OF @_0 DEFAULT",
    ]);
    let mut here = format!("CREATE TABLE @({}){partitioning}", local.join(", "));
    here += pick(random, &["", "; CREATE INDEX ON @ (n)", "; CREATE INDEX ON @ (length(body)) WHERE n > 3"]);
    if let Some(index) = second_unique {
        here += &format!("; CREATE UNIQUE INDEX ON {} {index}", if partitioning.is_empty() { "@" } else { "@_1" });
    }
    let mut triggers = vec![
        "AFTER INSERT OR UPDATE OR DELETE ON @ FOR EACH ROW EXECUTE FUNCTION note()",
        "AFTER UPDATE OF body ON @ FOR EACH ROW EXECUTE FUNCTION note()",
    ];
    if has_own_column {
        triggers.push("AFTER UPDATE OF mine ON @ FOR EACH ROW EXECUTE FUNCTION note()");
        triggers.push("BEFORE INSERT OR UPDATE OF body ON @ FOR EACH ROW EXECUTE FUNCTION count_writes()");
    }
    if generated.is_some() {
        triggers.push("AFTER UPDATE OF made ON @ FOR EACH ROW EXECUTE FUNCTION note()");
    }
    let has_triggers = random.bool();
    for (at, trigger) in triggers.iter().enumerate() {
        if !(has_triggers && random.bool()) {
            continue;
        }
        here += &format!("; CREATE TRIGGER t{at} {trigger}; ALTER TABLE @ ENABLE ALWAYS TRIGGER t{at}");
    }
    // With no key, the built-in worker takes any of the rows that are equal.
    let words = if key.is_some() { ["a", "A", "b"] } else { ["a", "B", "c"] };
    Shape { here: here.replace('@', &name), there, name, words }
}
