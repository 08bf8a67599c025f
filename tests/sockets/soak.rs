//! A few seconds of the soak that `cargo bench --bench soak` runs for ten minutes.

#[path = "../../benches/soak/scenario.rs"]
mod scenario;

#[tokio::test]
async fn sabotage_leaks_nothing_and_harms_no_other_stream() {
    let tally = scenario::run(1, std::time::Duration::from_secs(3), |_| {}).await;
    assert!(tally.intact > 0 && tally.sabotaged > 0 && tally.restarts > 0, "{tally:?}");
}
