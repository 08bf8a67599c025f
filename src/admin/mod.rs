//! The admin listener: metrics, health, readiness, the drain hook and the live page.

mod chores;
mod connections;
mod health;
mod live;
mod reply;
mod routes;
mod scrape;
mod start;
mod state;

pub use start::start;
