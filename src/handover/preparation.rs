//! All of a switchover that needs no pause.
//!
//! Its findings are stored with a fingerprint of both databases, and hold for as long as neither has moved.
use super::back::{self, Apart, Marks};
use super::obstacles::{self, Cause, Obstacle};
use super::{Run, closing, late};
use crate::catalog::moves::{Move, Part};
use crate::catalog::proof::{self, Wanted};
use crate::catalog::registry::State;
use crate::catalog::subscription::Subscription;
use crate::catalog::{features, secrets, tables};
use crate::database::contents::Which;
use crate::database::{self, Finding, LargeObjects, cluster, contents, verify};
use crate::error::{Error, Result};
use crate::pg::libpq::Connection;
use crate::pg::spi;
use crate::publisher::catalog::{REST_VERSION, SCHEMA_VERSION};
use crate::publisher::position;
use crate::row::{first, record};
use crate::schema::Ddl;
use crate::schema::create::Within;
use crate::schema::poll::archive;
use crate::schema::sequences::{self, Pair};
use crate::{retry, wait};
use plan::features::Feature;
use plan::handover::Call;
use serde::{Deserialize, Serialize};
use std::rc::Rc;
use std::time::Instant;

/// Moves when a logged table is rewritten or truncated, which puts it in doubt.
const FILES: &str =
    "SELECT sum(relfilenode::bigint) FROM pg_class WHERE oid >= 16384 AND relkind = 'r' AND relpersistence = 'p'";
const TRIGGERS: &str = "SELECT sum(hashtext(xmin::text)) FROM pg_trigger WHERE tgname = '_pg_receiver_fence'";
const OPTIONS: &str = "SELECT sum(hashtext(version)) FROM (SELECT xmin::text FROM receiver.subscription
    UNION ALL SELECT xmin::text FROM receiver.table_map UNION ALL SELECT xmin::text FROM receiver.schema_map
    UNION ALL SELECT id || ' ' || generation FROM receiver.table_state) entry (version)";

record! {
    #[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
    pub struct Version { pub schema: String, pub files: String, rest: String }
}

/// `rest` is left out unless there is `more` to add to it.
fn version_query(more: Option<&str>) -> String {
    let rest = more.map_or("''".into(), |more| format!("concat_ws(' ', ({REST_VERSION}), ({more}))"));
    format!("SELECT ({SCHEMA_VERSION}), ({FILES}), {rest}")
}

impl Version {
    /// As far as the fence leaves it unchanged.
    pub fn in_pause(server: &mut Connection) -> Result<Version> {
        server.one(&version_query(None), &[])?.read()
    }

    /// Of the publisher, and of this database. Both servers work at once.
    pub fn of_both(publisher: &mut Connection) -> Result<[Version; 2]> {
        publisher.send(&version_query(Some(TRIGGERS)), &[])?;
        let here = first(spi::dynamic(&version_query(Some(OPTIONS)), &[])?).read()?;
        Ok([first(publisher.rows()?).read()?, here])
    }

    pub fn has_schema_of(&self, other: &Version) -> bool {
        (&self.schema, &self.rest) == (&other.schema, &other.rest)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Preparation {
    pub versions: [Version; 2],
    schema_findings: Vec<Finding>,
    passwords: Vec<Finding>,
    way_back_findings: Vec<Finding>,
    /// A table is not as the application would expect it, or a partition has been kept.
    has_firm_obstacles: bool,
    pub sequences: Vec<Pair>,
    pub left_sequences: Vec<String>,
    /// There are rows that no stream carries.
    pub has_compared: bool,
    pub large_objects: LargeObjects,
    /// Encrypted.
    way_back: Option<String>,
}

pub struct Prepared {
    pub found: Preparation,
    /// Each is `None` if what is stored holds.
    apart: Option<Apart>,
    marks: Option<Marks>,
}

impl Prepared {
    pub fn store(&self, moving: &Move) -> Result {
        moving.set_part(Part::Preparation, &moving.is_following().then_some(&self.found))?;
        self.apart.as_ref().map_or(Ok(()), |apart| moving.set_part(Part::Apart, apart))?;
        self.marks.as_ref().map_or(Ok(()), |marks| moving.set_part(Part::Marks, marks))
    }

    /// What has not come here is never overwritten there.
    pub fn set_apart(&mut self, moving: &Move, obstacles: &[Obstacle]) -> Result {
        let is_of_rows = |obstacle: &Obstacle| matches!(obstacle, Obstacle::Found(Cause::Rows, _));
        if moving.has_way_back && obstacles.iter().any(is_of_rows) {
            let mut apart = self
                .apart
                .take()
                .map_or_else(|| moving.part(Part::Apart), |apart| Ok(Some(apart)))?
                .unwrap_or_default();
            for obstacle in obstacles {
                if let Obstacle::Found(Cause::Rows, finding) = obstacle {
                    apart.add(finding);
                }
            }
            self.apart = Some(apart);
        }
        Ok(())
    }
}

pub fn ddl(subscription: &Subscription) -> Ddl<'_> {
    Ddl { subscription, lsn: subscription.key().with(|entry| entry.status.applied_lsn) }
}

/// Returns what it has had to leave.
pub fn bring_compared(
    subscription: &Subscription,
    publisher: &mut Connection,
    which: Which,
    deadline: Option<Instant>,
) -> Result<Vec<Finding>> {
    loop {
        match contents::bring(ddl(subscription), publisher, which, Within::ThisTransaction) {
            Err(error) if retry::was_rewritten(&error) && deadline.is_none_or(|deadline| Instant::now() < deadline) => {
            }
            left => return left,
        }
    }
}

/// One that another subscription or a table of the user's draws from as well must not move backward.
fn sequences_to_set_exactly(subscription: &Subscription) -> Result<Vec<u32>> {
    let sql = "WITH ours AS MATERIALIZED (SELECT object FROM receiver.owned_object WHERE (subscription, class) = ($1::integer, 'pg_class'::regclass))
        SELECT oid FROM pg_class WHERE relkind = 'S'
        EXCEPT SELECT object FROM receiver.owned_object WHERE subscription <> $1::integer AND class = 'pg_class'::regclass
        EXCEPT SELECT refobjid FROM pg_depend JOIN pg_attrdef d ON (d.tableoid, d.oid) = (classid, objid) WHERE adrelid NOT IN (TABLE ours)";
    spi::column(sql, &[&subscription.id])
}

impl Run {
    pub(super) fn prepare(&mut self) -> Result {
        let subscription = Rc::clone(&self.subscription);
        features::require_compatible(&subscription, &[Feature::Switchover])?;
        subscription.require_superuser("switch over")?;
        let mut found: Preparation = self.moving.part(Part::Preparation)?.unwrap_or_default();
        let mut prepared_way_back = found.way_back.clone();
        prepared_way_back.iter_mut().try_for_each(secrets::open)?;
        self.request.way_back.as_deref().map_or(Ok(()), back::require_allowed)?;
        let way_back = self.request.way_back.clone().or(prepared_way_back.clone());
        let has_way_back_in_place = way_back == prepared_way_back
            && (way_back.is_none() || back::is_set_up(&subscription, &mut self.old()?.connection)?);
        let is_well = subscription.key().with(|entry| {
            entry.worker.running && entry.status.settled && entry.status.shown_state() == State::Streaming
        });
        if !is_well || found.versions[0].schema.is_empty() {
            self.catch_up(wait::await_stream)?;
        }
        let old = &mut self.old()?.connection;
        position::require_primary(old, &subscription)?;
        let versions = Version::of_both(old)?;
        let holds = has_way_back_in_place
            && !found.has_firm_obstacles
            && versions.iter().zip(&found.versions).all(|(now, then)| now.has_schema_of(then));
        let mut apart = None;
        let has_other_files = versions != found.versions;
        if !holds {
            let new_way_back = way_back.as_deref().filter(|_| !has_way_back_in_place);
            apart = self.examine(&mut found, new_way_back, way_back.is_some())?;
            found.way_back = way_back.as_deref().map(secrets::seal).transpose()?;
        } else if has_other_files || !proof::due(&subscription, Wanted::AwaitedOrDiffering, 1)?.is_empty() {
            self.catch_up(wait::await_proof)?;
            found.versions = versions;
        }
        self.moving.has_way_back = way_back.is_some();
        let marks = (way_back.is_some() && (!holds || has_other_files)).then(back::marks).transpose()?;
        self.obstacles.extend(obstacles::found(Cause::Schema, found.schema_findings.clone()));
        self.obstacles.extend(obstacles::in_rows(&subscription)?);
        self.obstacles.extend(obstacles::logins(found.passwords.clone())?);
        self.obstacles.extend(obstacles::found(Cause::WayBack, found.way_back_findings.clone()));
        self.check_fence()?;
        let lasting = closing::lasting_sessions(&mut self.old()?.connection)?;
        self.obstacles.extend(obstacles::found(Cause::Fence, lasting));
        if holds {
            self.catch_up_unstreamed(&mut found)?;
        }
        self.prepared = Some(Prepared { found, apart, marks });
        Ok(())
    }

    pub(super) fn check_fence(&mut self) -> Result {
        // An earlier attempt may have left it raised.
        self.old()?.lower()?;
        self.alterations = self.old()?.alterations()?;
        self.obstacles.extend(obstacles::found(Cause::Fence, closing::findings(&self.alterations)));
        Ok(())
    }

    pub(super) fn catch_up(&self, awaited: fn(&Subscription, Option<Instant>) -> Result<bool>) -> Result {
        let has_caught_up = awaited(&self.subscription, self.request.deadline)?;
        has_caught_up.then_some(()).ok_or_else(|| late("the subscription has not caught up, or has tables to compare"))
    }

    /// So that the pause has only what changes from now on.
    fn catch_up_unstreamed(&mut self, found: &mut Preparation) -> Result {
        let subscription = Rc::clone(&self.subscription);
        let is_rehearsal = self.call == Some(Call::Prepare);
        if found.has_compared && is_rehearsal {
            let left = bring_compared(&subscription, &mut self.slow_connection()?, Which::All, self.request.deadline)?;
            self.obstacles.extend(obstacles::found(Cause::Rows, left));
        }
        let old = &mut self.old()?.connection;
        let large_objects = &mut found.large_objects;
        if (is_rehearsal || !large_objects.are_all_read_again()) && !large_objects.look_unchanged(old)? {
            large_objects.bring(ddl(&subscription), old, Within::ThisTransaction)?;
        }
        self.obstacles.extend(obstacles::found(Cause::Rows, large_objects.left.clone()));
        Ok(())
    }

    /// Unlike the fence's, it gives way to the application's locks.
    pub(super) fn slow_connection(&self) -> Result<Connection> {
        let mut publisher = self.server()?.sql()?;
        publisher.expects_long_commands = true;
        publisher.query("SET TimeZone = 'UTC'", &[]).map(|_| publisher)
    }

    /// The slow work. Returns what a way back is to leave alone.
    fn examine(
        &mut self,
        found: &mut Preparation,
        new_way_back: Option<&str>,
        has_way_back: bool,
    ) -> Result<Option<Apart>> {
        let subscription = &Rc::clone(&self.subscription);
        let deadline = self.request.deadline;
        if self.call == Some(Call::Switchover) {
            obstacles::parked(subscription)?.map_or(Ok(()), Err)?;
        }
        let mut publisher = self.slow_connection()?;
        let fence = self.old()?;
        fence.begin()?;
        fence.lower()?;
        if let Some(conninfo) = new_way_back {
            back::set_up(subscription, &mut fence.connection, conninfo, deadline)?;
        }
        // The stream may add a table to its publication meanwhile, which moves the version.
        if !found.versions[0].schema.is_empty() {
            self.catch_up(wait::await_stream)?;
        }
        self.old()?.put_up(&subscription.publications, subscription.brings_all())?;
        if has_way_back {
            found.way_back_findings = back::list_tables(subscription, &mut self.old()?.connection, deadline)?;
        }
        let [there, _] = Version::of_both(&mut self.old()?.connection)?;
        self.catch_up(wait::await_proof)?;
        let [_, here] = Version::of_both(&mut self.old()?.connection)?;
        found.versions = [there, here];

        let firm = self.firm_obstacles(&mut publisher)?;
        found.has_firm_obstacles = !firm.is_empty();
        self.obstacles.extend(firm.into_iter().map(Obstacle::Firm));
        let mut roles = Vec::new();
        if subscription.brings_all() {
            roles.extend(
                cluster::bring(ddl(subscription), &mut publisher)?.into_iter().filter(|finding| finding.is_excused),
            );
        }
        (found.passwords, found.schema_findings) = roles
            .into_iter()
            .partition(|finding| finding.kind == "password" && finding.difference.starts_with("missing: it cannot"));
        let examined = match database::require_readable(&publisher) {
            Ok(()) => verify::before_switchover(subscription, deadline)?,
            Err(_) => verify::Examined::default(),
        };
        found.schema_findings.extend(examined.findings);
        // What the comparison has refused is not worth the rest of the work.
        if self.call == Some(Call::Switchover) {
            self.request.accepted.require_none(&self.obstacles)?;
            self.request.accepted.require_none(&obstacles::found(Cause::Schema, found.schema_findings.clone()))?;
        }
        self.old()?.put_up(&subscription.publications, subscription.brings_all())?;

        found.has_compared = !contents::names(subscription, &mut publisher, Which::All)?.is_empty();
        let left = bring_compared(subscription, &mut publisher, Which::AllAfresh, deadline)?;
        found.large_objects.bring(ddl(subscription), &mut publisher, Within::ThisTransaction)?;
        self.obstacles.extend(obstacles::found(Cause::Rows, left.into_iter().chain(found.large_objects.left.clone())));
        let synced = sequences::sync(subscription, &mut publisher)?;
        let exact: std::collections::HashSet<u32> = sequences_to_set_exactly(subscription)?.into_iter().collect();
        let exactly = |pair: Pair| Pair { may_go_back: pair.may_go_back || exact.contains(&pair.to), ..pair };
        found.sequences = synced.pairs.into_iter().map(exactly).collect();
        found.left_sequences = synced.left;
        has_way_back
            .then(|| Apart::of(subscription, &mut publisher, Some(examined.keys), &found.way_back_findings))
            .transpose()
    }

    fn firm_obstacles(&self, publisher: &mut Connection) -> Result<Vec<Error>> {
        let subscription = &self.subscription;
        let mut all = Vec::from_iter(archive::complaint(&archive::kept(subscription, publisher)?));
        let mut waivable =
            Vec::from_iter(database::require_readable(publisher).err().map(|error| {
                error.hint("To switch over with the schemas not compared, add allow_differences => true.")
            }));
        for table in tables::all(subscription.id)?.iter().filter(|table| table.is_live()) {
            let used = [features::of_table(subscription, &table.remote)?, vec![Feature::Switchover]].concat();
            let refusal = features::require_compatible(subscription, &used).err();
            waivable.extend(refusal.map(|error| error.during(format!("checking table {}", table.remote))));
        }
        if self.request.accepted.is_all {
            waivable.iter().take(1).for_each(crate::pg::report::warning);
        } else {
            all.extend(waivable);
        }
        Ok(all)
    }
}
