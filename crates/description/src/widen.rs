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
    let ((base, sizes), (other_base, other_sizes)) = (split(one), split(other));
    if base != other_base {
        let highest = |ladder: &&[&'static str]| {
            let rank = |name: &str| ladder.iter().position(|step| *step == name);
            Some(ladder[rank(&base)?.max(rank(&other_base)?)])
        };
        return LADDERS.iter().find_map(highest).unwrap_or("text").into();
    }
    match (base.as_str(), &sizes[..], &other_sizes[..]) {
        ("numeric", [digits, scale], [other_digits, other_scale]) => {
            let (whole, scale) = ((digits - scale).max(other_digits - other_scale), *scale.max(other_scale));
            if whole + scale > 1000 { base } else { format!("numeric({},{scale})", whole + scale) }
        }
        ("character" | "bit", ..) => "text".into(),
        (_, [size], [other_size]) => if size > other_size { one } else { other }.into(),
        _ => base,
    }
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
        ] {
            assert_eq!([common_type(one, other), common_type(other, one)], [both; 2]);
        }
    }
}
