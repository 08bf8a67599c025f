//! What is done every few seconds, whether or not anyone asks.

use std::sync::Arc;

use super::state::{Admin, in_background};

use crate::sinks::live::History;
use proxy::runtime::memory;

pub async fn run(admin: Arc<Admin>) {
    let mut ticks = tokio::time::interval(History::TICK);
    ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        memory::tidy_thread();
        let admin = Arc::clone(&admin);
        _ = in_background(move || {
            admin.telemetry.add_point();
            memory::give_back();
        })
        .await;
    }
}
