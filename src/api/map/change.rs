//! Stores a mapping, checks it against the tables that it reaches, and says what becomes of their rows.
use super::owner_of;
use crate::apply::binding::Announced;
use crate::apply::transforming;
use crate::catalog::mapping::Mapping;
use crate::catalog::subscription::Subscription;
use crate::catalog::tables::{self, Phase, TableState};
use crate::catalog::{features, review};
use crate::error::{Error, Result};
use crate::pg::expression::Expression;
use crate::pg::text::{Name, ident};
use crate::pg::{report, role, spi, table};
use crate::publisher::catalog::Published;
use crate::schema::expressions;
use crate::schema::review::Lineages;
use crate::sqlstate;
use plan::Retention;
use plan::review::{Relation, Review, Subject, partition_roots};
use std::collections::{BTreeMap, HashMap};

pub struct Change<'a> {
    pub subscription: &'a Subscription,
    pub lineages: Option<&'a Lineages>,
    pub published: &'a [Published],
}

impl Change<'_> {
    /// `is_meant` says which tables the mapping is for. If it `names` one that is withheld, that may come.
    pub fn make(
        &self,
        is_meant: &dyn Fn(&Name) -> bool,
        has_mask: bool,
        names: Option<&Relation>,
        store: impl FnOnce() -> Result,
    ) -> Result {
        let subscription = self.subscription;
        let id = subscription.id;
        let lineages = self.lineages.filter(|_| has_mask || subscription.has_mask);
        match lineages {
            Some(lineages) if subscription.has_mask => drop(lineages.follow(subscription)?),
            Some(lineages) => {
                spi::execute("UPDATE receiver.subscription SET has_mask = true WHERE id = $1::integer", &[&id])?;
                lineages.approve_present(subscription)?;
            }
            None => {}
        }
        let before = tables::all(id)?;
        store()?;
        if let Some(lineages) = lineages {
            let reviews = review::all(id)?;
            let is_withheld = |oid: u32| reviews.get(&oid).is_none_or(|review| !review.is_approved);
            let may_approve = role::can_become(role::caller(), subscription.owner());
            let named = lineages
                .with_partitions(|relation| may_approve && names.is_some_and(|named| named.oid == relation.oid));
            let approves = |relation: &Relation, subject: Subject<'_>| {
                named.contains(&relation.oid) && is_withheld(relation.oid) && !matches!(subject, Subject::OnceMasked(_))
            };
            lineages.revise(subscription, &approves, true)?;
        }
        let reviews = review::all(id)?;
        lineages.filter(|_| has_mask).map_or(Ok(()), |lineages| require_no_partition_key(id, lineages, &reviews))?;
        for table in self.published {
            let review = reviews.get(&table.oid);
            let is_reached = is_meant(&table.name) || review.is_some_and(|review| !review.linked.is_empty());
            if is_reached && review.is_none_or(|review| review.is_approved) {
                let local = tables::local_name(id, &table.name)?;
                require_workable(subscription, table, &local, &Mapping::of(id, &table.name)?)?;
            }
        }
        for old in before.iter().filter(|old| old.state != Phase::Unpublished && table::find(&old.local).is_some()) {
            let local = tables::local_name(id, &old.remote)?;
            let new = Mapping::of(id, &old.remote)?;
            if local != old.local {
                report::notice(format!(
                    "table {} keeps its rows and is no longer followed; {} is copied into {local}",
                    old.local, old.remote
                ));
                continue;
            }
            require_no_old_values(old, &new)?;
            if (&new.given, &new.constants, new.mode) != (&old.mapping.given, &old.mapping.constants, old.mapping.mode)
            {
                change_in_place(subscription, old, &new)?;
            }
        }
        subscription.restart_at_commit();
        Ok(())
    }
}

/// `None` if they call a function that a clone may be about to bring.
pub fn compile(
    subscription: &Subscription,
    mapping: &Mapping,
    table: &Published,
    local: &Name,
) -> Result<Option<BTreeMap<String, Expression>>> {
    let compile =
        || expressions::compile(mapping, local, &table.columns, owner_of(subscription, local), &|_| Ok(false));
    if subscription.brings_all() && table::find(local).is_none() {
        let trial = crate::pg::xact::subtransaction(|| compile().map(drop));
        if trial.is_err_and(|error| error.code == sqlstate::UNDEFINED_FUNCTION) {
            return Ok(None);
        }
    }
    compile().map(Some)
}

fn require_workable(subscription: &Subscription, table: &Published, local: &Name, mapping: &Mapping) -> Result {
    let expressions = compile(subscription, mapping, table, local)?.unwrap_or_default();
    let exists = table::find(local).is_some();
    let is_kept = "SELECT EXISTS (SELECT FROM pg_attribute WHERE attrelid = to_regclass($1) AND attname = $2::name)";
    let may_be_large =
        "SELECT coalesce((SELECT typstorage <> 'p' FROM pg_type WHERE oid = $1::oid AND oid < 10000), true)";
    for at in expressions.values().filter(|expression| expression.inputs().len() > 1).flat_map(Expression::inputs) {
        let column = &table.columns[at];
        let is_lost = expressions.contains_key(&column.name)
            || mapping.left_out.contains(&column.name)
            || exists && !spi::one(is_kept, &[&local.quoted(), &column.name])?.flag();
        let is_short = column.type_name.starts_with("character") && (0..100).contains(&column.typmod);
        if is_lost && !column.key && !is_short && spi::one(may_be_large, &[&column.type_oid])?.flag() {
            return Err(transforming::not_kept(&Announced::from_catalog(table), at));
        }
    }
    features::require_compatible(subscription, &features::of_table(subscription, &table.name)?)?;
    let unique = "SELECT string_agg(indexrelid::regclass::text, ', ') FROM pg_index WHERE indrelid = to_regclass($1) AND indisunique AND indpred IS NULL
        AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = indrelid AND attnum = ANY (indkey) AND (attname LIKE '\\_valid\\_%' OR attname <> ALL ($2::name[] || $3::name[])))";
    let names = Vec::from_iter(table.columns.iter().map(|column| &column.name));
    match spi::one(unique, &[&local.quoted(), &names, &Vec::from_iter(mapping.constants.keys())])?.get() {
        Some(indexes) if mapping.mode == Retention::History => Err(Error::setup(
            format!("table {local} cannot hold two versions of a row, because of {indexes}"),
            "Name a new table. Or put in the place of those an index that is not unique.",
        )),
        _ => Ok(()),
    }
}

fn change_in_place(subscription: &Subscription, old: &TableState, new: &Mapping) -> Result {
    let table = &old.local;
    if new.constants != old.mapping.constants {
        return Err(Error::setup(
            format!("the constant columns of table {table} cannot change, since its keys are made of them"),
            "Name a new table, or drop this one first.",
        ));
    }
    if old.mapping.mode != Retention::Mirror && new.mode != old.mapping.mode {
        return Err(Error::setup(
            format!("the old rows in table {table} would be lost in another mode"),
            "Name a new table, which leaves this one as it is.",
        ));
    }
    let stays = match new.mode {
        Retention::Mirror => {
            "Earlier values stay in its dead rows until VACUUM FULL, and in the WAL and backups of this server"
        }
        _ => "Its old rows keep the values that they have",
    };
    report::notice(format!(
        "table {table} is compared with the publisher's again, and its rows are rewritten. {stays}"
    ));
    let sql = "INSERT INTO receiver.resync_request VALUES ($1::integer, $2::integer) ON CONFLICT DO NOTHING";
    spi::execute(sql, &[&subscription.id, &old.id])
}

/// A mask may also have come by a foreign key, from another table's mapping.
fn require_no_old_values(old: &TableState, new: &Mapping) -> Result {
    let is_newly_hidden =
        |name: &&String| !old.mapping.columns.contains_key(*name) && !old.mapping.left_out.contains(*name);
    let mut hidden = new.review.iter().flat_map(|review| review.masks.keys()).filter(is_newly_hidden);
    match hidden.next().filter(|_| old.mapping.mode != Retention::Mirror) {
        Some(column) => Err(Error::setup(
            format!("the old rows in table {} would keep the values of column {}", old.local, ident(column)),
            "Name a new table, and drop this one.",
        )),
        None => Ok(()),
    }
}

/// Masked values would belong in other partitions, and the bounds of a list would show the hidden ones.
fn require_no_partition_key(id: i32, lineages: &Lineages, reviews: &HashMap<u32, Review>) -> Result {
    let roots = partition_roots(&lineages.relations);
    for parent in &lineages.relations {
        for key in parent.columns.iter().filter(|column| column.is_list_or_hash_key) {
            let is_masked = |(oid, root): (&u32, &u32)| {
                *root == roots[&parent.oid]
                    && reviews.get(oid).is_some_and(|review| review.masks.contains_key(&key.name))
            };
            let name = Name::new(&parent.schema, &parent.name);
            let is_made_by_hand =
                table::find(&tables::local_name(id, &name)?).is_some_and(|oid| table::kind_and_owner(oid).0 != b'p');
            if !is_made_by_hand && roots.iter().any(is_masked) {
                return Err(Error::setup(
                    format!("column {} cannot be masked, since table {name} is partitioned by it", ident(&key.name)),
                    "Publish the table through its root, and create it here with no partitions first. In a clone, exclude it.",
                ));
            }
        }
    }
    Ok(())
}
