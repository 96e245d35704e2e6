//! The type for a column that has to go on holding the values of another.
use crate::rewrite::first_list;

/// Each holds the values of those before it.
const LADDERS: [&[&str]; 4] = [
    &["smallint", "integer", "bigint", "numeric"],
    &["real", "double precision"],
    &["character varying", "text"],
    &["date", "timestamp without time zone", "timestamp with time zone"],
];

/// A type's name without its sizes, and those.
fn split(name: &str) -> (String, Vec<i32>) {
    first_list(name).map_or((name.to_owned(), Vec::new()), |(before, sizes, after)| {
        (format!("{before}{after}"), sizes.split(',').filter_map(|size| size.trim().parse().ok()).collect())
    })
}

/// The narrowest type that holds the values of both. Names are as `format_type` writes them.
pub fn common_type(one: &str, other: &str) -> String {
    if one == other {
        return one.into();
    }
    if let (Some(one), Some(other)) = (one.strip_suffix("[]"), other.strip_suffix("[]")) {
        return common_type(one, other) + "[]";
    }
    let (base, sizes) = split(one);
    let (other_base, other_sizes) = split(other);
    // With no length, the type keeps each value's own padding.
    if [&base, &other_base].iter().all(|base| ["character", "bpchar"].contains(&base.as_str())) {
        return "bpchar".into();
    }
    if base != other_base {
        let highest = |ladder: &&[&'static str]| {
            let rank = |name: &str| ladder.iter().position(|step| *step == name);
            Some(ladder[rank(&base)?.max(rank(&other_base)?)])
        };
        return LADDERS.iter().find_map(highest).unwrap_or("text").into();
    }
    match (base.as_str(), &sizes[..], &other_sizes[..]) {
        ("numeric", [digits, scale], [other_digits, other_scale]) => {
            let whole = (digits - scale).max(other_digits - other_scale);
            let scale = *scale.max(other_scale);
            if whole + scale > 1000 { base } else { format!("numeric({},{scale})", whole + scale) }
        }
        ("bit", ..) => "text".into(),
        (_, [size], [other_size]) => if size > other_size { one } else { other }.into(),
        _ => base,
    }
}

/// Whether a cast to a wider type gives what reading the value's text does.
pub fn casts_as_read(from: &str, to: &str) -> bool {
    let base = |name: &str| split(name.trim_end_matches("[]")).0.replace("bpchar", "character");
    let is_on = |ladder: &[&str]| ladder.contains(&base(from).as_str()) && ladder.contains(&base(to).as_str());
    from.ends_with("[]") == to.ends_with("[]") && (base(from) == base(to) || is_on(LADDERS[0]) || is_on(LADDERS[2]))
}

/// Whether a publisher's values may be written in another way after this change of type, which need not rewrite them.
pub fn changes_text(from: &str, to: &str) -> bool {
    let is_known = |name: &str| LADDERS.iter().any(|ladder| ladder.contains(&split(name).0.as_str())) || name == "cidr";
    is_known(from) && !casts_as_read(from, to)
}

#[cfg(test)]
mod tests {
    use super::common_type;

    #[test]
    fn no_value_of_either_is_lost() {
        for (one, other, both) in [
            ("integer", "bigint", "bigint"),
            ("bigint", "numeric(5,2)", "numeric"),
            ("numeric(10,4)", "numeric(12,2)", "numeric(14,4)"),
            ("numeric", "double precision", "text"),
            ("real[]", "double precision[]", "double precision[]"),
            ("date", "timestamp(0) without time zone", "timestamp without time zone"),
            ("character varying(9)", "character varying(10)", "character varying(10)"),
            ("character varying(9)", "character varying", "character varying"),
            ("integer", "uuid", "text"),
            ("character(4)", "character(8)", "bpchar"),
            ("character(4)", "bpchar", "bpchar"),
        ] {
            assert_eq!([common_type(one, other), common_type(other, one)], [both; 2]);
        }
    }
}
