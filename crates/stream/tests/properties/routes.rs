use stream::route::{Hop, MAX_HOPS, Route};

#[test]
fn a_route_survives_in_an_origins_name() {
    let route = Route((0..MAX_HOPS).map(|n| Hop::new("7", "shop", &format!("s{n}"))).collect());
    let name = format!("pg_receiver_4294967295_2147483647_c15{route}");
    assert!(name.len() <= 512);
    assert_eq!(Route::of_origin(&name), route);
    assert_ne!(route.0[0].slot, route.0[1].slot);
    assert_eq!(Route::of_origin("pg_16384"), Route::default());
}

#[test]
fn the_stored_spelling_of_a_hop_never_changes() {
    assert_eq!(Route(vec![Hop::new("7", "shop", "s")]).to_string(), "/f098d168ce0c.5235cafb");
}
