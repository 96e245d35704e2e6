//! Indexes and constraints.
use description::{IndexOrConstraint, Kind};
use fastrand::Rng;
use plan::guard::{Claim, Loss, Owners, objection};
use plan::parts::{self, Circumstances, Described, Followed, Form};
use plan::{Evidence, PartChange, Policy, Refusal, Retention, Sharing, Step, Terms, When};

#[derive(Clone, Debug, PartialEq)]
struct Owned {
    key: String,
    name: String,
    kind: Kind,
    part: IndexOrConstraint,
}

impl Owned {
    fn draw(rng: &mut Rng) -> Owned {
        let column = rng.choice(["a", "b"]).unwrap();
        let (kind, definition, unique) = match rng.u8(..6) {
            0 => (Kind::Key, format!("PRIMARY KEY ({column})"), true),
            1 => (Kind::Key, format!("UNIQUE ({column})"), true),
            2 => (Kind::Index, format!("btree ({column})"), true),
            3 => (Kind::Index, format!("btree ({column})"), false),
            4 => (Kind::Key, format!("EXCLUDE USING gist ({column} WITH &&)"), true),
            _ => (Kind::Check, format!("CHECK ({column} > 0)"), false),
        };
        let is_identity = definition.starts_with("PRIMARY");
        let part = IndexOrConstraint { definition, unique, is_identity, ..IndexOrConstraint::default() };
        Owned { key: rng.u64(..).to_string(), name: format!("part{}", rng.u64(..)), kind, part }
    }

    fn described(&self) -> Described<'_> {
        Described { key: &self.key, name: &self.name, kind: self.kind, part: &self.part }
    }

    fn refuses_rows(&self) -> bool {
        self.part.unique || self.kind == Kind::Check
    }
}

fn plan(here: &[Owned], there: &[Owned], terms: Terms<'_>) -> Vec<Step> {
    let followed: Vec<Followed<'_>> = here
        .iter()
        .map(|part| Followed { described: part.described(), local_definition: Some(&part.part.definition) })
        .collect();
    parts::plan(&followed, &there.iter().map(Owned::described).collect::<Vec<_>>(), &[], terms)
}

fn take(here: &mut Vec<Owned>, there: &[Owned], steps: &[Step]) {
    let find = |key: &String| there.iter().find(|part| part.key == *key).unwrap().clone();
    for step in steps {
        match step {
            Step::Part(PartChange::Drop(key)) => here.retain(|part| part.key != *key),
            Step::Part(PartChange::Create(key)) => here.push(find(key)),
            Step::Part(PartChange::Follow { from, to }) => {
                let old = here.iter_mut().find(|part| part.key == *from).unwrap();
                assert_eq!(old.part, find(to).part, "it stands for another definition");
                *old = find(to);
            }
            _ => {}
        }
    }
}

#[test]
fn no_part_is_left_that_the_publishers_rows_need_not_pass() {
    super::for_each_seed(|rng| {
        let mut here: Vec<Owned> = (0..3).map(|_| Owned::draw(rng)).collect();
        let mut there = here.clone();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..there.len().max(1));
            match rng.u8(..4) {
                0 if at < there.len() => drop(there.remove(at)),
                1 if at < there.len() => there[at].key = rng.u64(..).to_string(),
                2 if at < there.len() => there[at].name.push('x'),
                _ => there.push(Owned::draw(rng)),
            }
        }
        let when =
            rng.choice([When::Behind, When::Refused(Refusal::Constraint), When::Copying, When::Reached]).unwrap();
        let terms = Terms { when, evidence: Evidence::Inferred, policy: Policy::default(), owners: Owners::default() };
        let steps = plan(&here, &there, terms);
        assert!(!when.is_behind() || !steps.iter().any(|step| matches!(step, Step::Part(PartChange::Create(_)))));
        take(&mut here, &there, &steps);
        assert!(here.iter().all(|part| !part.refuses_rows() || there.iter().any(|kept| kept.key == part.key)));
        assert!(when.is_behind() || there.iter().all(|part| !part.part.is_identity || here.contains(part)));
        assert_eq!(plan(&here, &there, terms), []);
    });
}

#[test]
fn no_form_refuses_another_tenants_row_or_an_old_version() {
    super::for_each_seed(|rng| {
        let part = Owned::draw(rng);
        let sharing = rng.choice([Sharing::Sole, Sharing::Tenant]).unwrap();
        let retention = rng.choice([Retention::Mirror, Retention::SoftDelete, Retention::History]).unwrap();
        let is_tenant = sharing == Sharing::Tenant;
        let constants = if is_tenant { "tenant, " } else { "" };
        let circumstances =
            Circumstances { constants, reads_mapped_values: rng.bool(), is_lacked_by_others: is_tenant && rng.bool() };
        match parts::form(part.described(), Policy { sharing, retention, ..Policy::default() }, &circumstances) {
            Form::Enforced(definition) if part.refuses_rows() => {
                assert!(!circumstances.is_lacked_by_others);
                assert!(part.part.is_identity || !circumstances.reads_mapped_values);
                assert!(!part.part.unique || retention != Retention::History);
                assert!(!part.part.unique || definition.contains(&format!("({constants}")), "{definition}");
            }
            Form::Enforced(_) => {}
            _ => assert!(is_tenant || retention != Retention::Mirror || circumstances.reads_mapped_values),
        }
    });
}

#[test]
fn nothing_goes_that_is_the_subscribers_own_or_that_another_source_needs() {
    for evidence in [Evidence::Reported, Evidence::Inferred] {
        let permits =
            |loss, claim, has_other_users| objection(loss, Owners { claim, has_other_users }, evidence).is_none();
        for loss in [Loss::Object, Loss::Restriction, Loss::Definition] {
            assert!(!permits(loss, Claim::None, false) && permits(loss, Claim::Created, false));
            assert_eq!(permits(loss, Claim::Created, true), loss == Loss::Restriction);
        }
        assert_eq!(permits(Loss::Object, Claim::Adopted, false), evidence == Evidence::Reported);
    }
}
