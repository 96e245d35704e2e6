//! After each plan: its source's rows are right, a second plan is empty, and nobody else has lost anything.
use super::publisher::Publisher;
use super::subscriber::{Column, Table};
use description::Attribute;
use description::widen::common_type;
use fastrand::Rng;
use plan::columns::{self, LocalColumn, Mapping, Places, Plan, Source};
use plan::guard::{Claim, Owners};
use plan::{ColumnChange, Evidence, Hazard, Policy, Retention, Sharing, Step, Terms, When};

const USERS_OWN: &str = "own";
const MASKED: &str = "a";
/// The row of a history table that stands for its old versions.
const OLD_VERSION: usize = 99;

struct Tenant {
    publisher: Publisher,
    /// As it was when it was last followed.
    followed: Publisher,
    places: Places,
}

struct World {
    table: Table,
    tenants: Vec<Tenant>,
    mapping: Mapping,
    terms: Terms<'static>,
}

impl World {
    fn draw(rng: &mut Rng) -> World {
        let count = rng.usize(1..4);
        let sharing = if count > 1 { Sharing::Tenant } else { Sharing::Sole };
        let retention = if rng.u8(..4) == 0 { Retention::History } else { Retention::Mirror };
        let policy = Policy { sharing, retention, ..Policy::default() };
        let evidence = rng.choice([Evidence::Reported, Evidence::Inferred]).unwrap();
        let owners = Owners { claim: Claim::Created, has_other_users: policy.holds_other_rows() };
        let text = |name: &str| Attribute { name: name.into(), type_name: "text".into(), ..Attribute::default() };
        let mut mapping = Mapping::default();
        mapping.filled.extend(retention.end_column().map(text));
        if rng.u8(..4) == 0 {
            mapping.filled.push(text(MASKED));
            mapping.replaced.push(MASKED.into());
        }
        let tenant = |number: usize| {
            let publisher = Publisher::new(number);
            let followed = Publisher { columns: Vec::new(), ..publisher.clone() };
            Tenant { publisher, followed, places: Places::default() }
        };
        let terms = Terms { when: When::Reached, evidence, policy, owners };
        let mut world = World { table: Table::default(), tenants: (0..count).map(tenant).collect(), mapping, terms };
        if std::env::var_os("SEED").is_some() {
            println!("{terms:?} {:?}", world.mapping.replaced);
        }
        (0..count).for_each(|tenant| world.follow(tenant));
        (0..count).for_each(|tenant| world.write_row(tenant));
        if retention == Retention::History {
            world.table.rows.push(OLD_VERSION);
            world.table.columns.iter_mut().for_each(|column| drop(column.values.insert(OLD_VERSION, "old".into())));
        }
        let shape = LocalColumn { name: USERS_OWN.into(), type_name: "text".into(), ..LocalColumn::default() };
        world.table.columns.push(Column { shape, sent_by: Vec::new(), values: [(0, "the user's".into())].into() });
        world
    }

    fn plan(&self, tenant: usize, when: When<'static>) -> Plan {
        let Tenant { publisher, followed, places } = &self.tenants[tenant];
        let mut others = Vec::new();
        for other in self.tenants.iter().filter(|other| other.publisher.tenant != tenant) {
            others.extend(other.followed.columns.iter().map(|column| other.places.local_name(&column.name).to_owned()));
        }
        let source = Source { followed: &followed.columns, now: &publisher.columns, places, mapping: &self.mapping };
        let as_seen = |column: &Column| {
            let has_values = self.terms.policy.holds_other_rows() && column.values.contains_key(&tenant);
            LocalColumn { was_published: column.sent_by.contains(&tenant) || has_values, ..column.shape.clone() }
        };
        let local: Vec<LocalColumn> = self.table.columns.iter().map(as_seen).collect();
        columns::plan(&local, &source, &others, Terms { when, ..self.terms })
    }

    fn take(&mut self, tenant: usize, plan: Plan) {
        if std::env::var_os("SEED").is_some() {
            println!("tenant {tenant}: {:?}\n  {plan:?}", shown(&self.tenants[tenant].publisher.columns));
        }
        for step in &plan.steps {
            let Step::Column(name, change) = step else { continue };
            let before = self.count_values();
            self.table.take(name, change);
            assert!(
                self.count_values() >= before || step.hazards().contains(&Hazard::LosesData),
                "{step:?} loses data"
            );
            if let ColumnChange::Rename(to) = change {
                self.tenants.iter_mut().for_each(|other| other.places.follow_rename(name, to));
            }
        }
        let Tenant { publisher, followed, places } = &mut self.tenants[tenant];
        *places = plan.places;
        *followed = publisher.clone();
        for column in publisher.columns.iter().filter(|column| column.generated.is_none()) {
            self.table.column(places.local_name(&column.name)).sent_by.push(tenant);
        }
    }

    fn count_values(&self) -> usize {
        self.table.columns.iter().map(|column| column.values.len()).sum()
    }

    fn follow(&mut self, tenant: usize) {
        let plan = self.plan(tenant, When::Reached);
        // A column that the stream begins to send after a rewrite is copied, whatever the plan says.
        let Tenant { publisher, followed, .. } = &self.tenants[tenant];
        let is_newly_sent = |column: &Attribute| {
            column.generated.is_none()
                && description::earlier(&followed.columns, column).is_none_or(|was| was.generated.is_some())
        };
        let is_rewritten = publisher.file != followed.file && publisher.columns.iter().any(is_newly_sent);
        if !(is_rewritten && self.terms.evidence == Evidence::Inferred)
            && plan.steps.iter().all(|step| step.reason_to_copy().is_none())
        {
            return self.take(tenant, plan);
        }
        self.table.rows.retain(|row| *row != tenant);
        for column in self.table.columns.iter_mut().filter(|column| column.shape.name != USERS_OWN) {
            column.values.remove(&tenant);
        }
        self.take(tenant, self.plan(tenant, When::Copying));
        self.write_row(tenant);
    }

    fn expected(&self, publisher: &Publisher, column: &Attribute) -> Option<String> {
        let value = publisher.value(column);
        let is_masked = self.mapping.replaced.contains(&column.name);
        if is_masked { value.map(|_| "masked".into()) } else { value }
    }

    /// As the stream or a copy does. A column that is generated there and not here is computed on its way.
    fn write_row(&mut self, tenant: usize) {
        let Tenant { followed, places, .. } = &self.tenants[tenant];
        for column in &followed.columns {
            let value = self.expected(followed, column);
            let here = self.table.column(places.local_name(&column.name));
            assert!(here.shape.generated.is_none() || column.generated.is_some(), "{} cannot be written", column.name);
            here.values.remove(&tenant);
            if here.shape.generated.is_none() {
                here.values.extend(value.map(|value| (tenant, value)));
            }
        }
        if !self.table.rows.contains(&tenant) {
            self.table.rows.push(tenant);
        }
    }

    fn require_right(&self, tenant: usize) {
        let Tenant { followed, places, .. } = &self.tenants[tenant];
        for column in &followed.columns {
            let name = places.local_name(&column.name);
            let found = self.table.value(name, tenant);
            let is_made_from_mask = found.as_ref().is_some_and(|value| value.contains("(masked"));
            assert!(
                found == self.expected(followed, column) || is_made_from_mask,
                "tenant {tenant} has {found:?} for {column:?}"
            );
            let here = &self.table.find(name).unwrap().shape;
            assert!(column.not_null || !here.not_null, "{name} refuses a NULL of tenant {tenant}");
            assert!(here.generated.is_none() || column.generated.is_some(), "tenant {tenant} cannot write {name}");
            if !self.mapping.replaced.contains(&column.name) {
                assert_eq!(common_type(&here.type_name, &column.type_name), here.type_name, "{name} is too narrow");
            }
        }
        for Column { shape, .. } in &self.table.columns {
            let is_fed = followed.columns.iter().any(|column| places.local_name(&column.name) == shape.name);
            let has_fallback = shape.has_default && self.terms.policy.sharing == Sharing::Tenant;
            assert!(
                is_fed || !shape.not_null && !has_fallback,
                "{} needs or invents a value of tenant {tenant}",
                shape.name
            );
        }
    }

    /// A table that has one source and nothing else, and whose every command is reported, is just as that source.
    fn require_same_shape(&self) {
        let publisher = &self.tenants[0].publisher;
        assert_eq!(self.table.columns.len(), publisher.columns.len() + 1);
        for column in &publisher.columns {
            let here = &self.table.find(&column.name).unwrap().shape;
            assert_eq!((&here.type_name, &here.generated), (&column.type_name, &column.generated));
            assert_eq!((here.not_null, here.has_default), (column.not_null, column.default.is_some()), "{column:?}");
            assert_eq!(here.is_identity, column.identity.is_some());
        }
    }
}

fn shown(columns: &[Attribute]) -> Vec<String> {
    let show = |column: &Attribute| {
        format!("{}#{} {} {}", column.name, column.number, column.type_name, column.generated.as_deref().unwrap_or(""))
    };
    columns.iter().map(show).collect()
}

fn is_stricter(step: &Step) -> bool {
    matches!(
        step,
        Step::Column(_, ColumnChange::SetNotNull(_) | ColumnChange::AddIdentity(_) | ColumnChange::SetExpression(_))
    )
}

#[test]
fn whatever_a_tenant_migrates_every_row_stays_right() {
    super::for_each_seed(|rng| {
        let mut world = World::draw(rng);
        let is_reported = world.terms.evidence == Evidence::Reported;
        let old_values = |world: &World| {
            world.table.columns.iter().filter(|column| column.values.contains_key(&OLD_VERSION)).count()
        };
        for _ in 0..12 {
            let tenant = rng.usize(..world.tenants.len());
            for _ in 0..if is_reported { 1 } else { rng.usize(1..4) } {
                world.tenants[tenant].publisher.migrate(rng, MASKED);
            }
            assert!(
                is_reported || !world.plan(tenant, When::Behind).steps.iter().any(is_stricter),
                "older rows are still to come"
            );
            let kept = old_values(&world);
            world.follow(tenant);
            (0..world.tenants.len()).for_each(|tenant| world.require_right(tenant));
            assert_eq!(world.plan(tenant, When::Reached).steps, [], "the second plan");
            assert_eq!(world.table.value(USERS_OWN, 0).as_deref(), Some("the user's"));
            assert!(old_values(&world) >= kept, "an old version has lost a value");
            if is_reported && world.mapping.filled.is_empty() && world.tenants.len() == 1 {
                world.require_same_shape();
            }
            if rng.bool() {
                world.tenants[tenant].publisher.write_all();
                world.tenants[tenant].followed = world.tenants[tenant].publisher.clone();
                world.write_row(tenant);
            }
        }
    });
}
