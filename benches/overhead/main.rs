//! `cargo bench --bench overhead [-- ROUNDS] [SECTION...] [ROW...]`: our error against the truth, and our
//! cost beside nginx and HAProxy. Linux only. `docs/accuracy.md` explains each figure.

#![cfg_attr(
    target_os = "linux",
    expect(clippy::unwrap_used, reason = "a benchmark fails by panicking")
)]

#[cfg(target_os = "linux")]
#[path = "."]
mod linux {
    pub mod burdens;
    pub mod events;
    #[path = "../../tests/sockets/frames.rs"]
    #[expect(dead_code, reason = "the tests use the rest")]
    pub mod frames;
    pub mod http1;
    pub mod http2;
    pub mod instructions;
    pub mod late;
    pub mod load;
    #[path = "../../tests/sockets/packets.rs"]
    #[expect(dead_code, reason = "the tests use the rest")]
    pub mod packets;
    pub mod peers;
    pub mod published;
    pub mod sections;
    #[path = "../../tests/support/mod.rs"]
    pub mod support;
    pub mod table;
    pub mod trial;
    pub mod watch;
}

#[cfg(target_os = "linux")]
use linux::{
    events, frames, http1, http2, late, load, packets, peers, published, support, table, trial,
};

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("this benchmark needs Linux");
}

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    const SECTIONS: [&str; 11] = [
        "accuracy",
        "late",
        "instructions",
        "paced",
        "prompts",
        "saturated",
        "memory",
        "burdens",
        "growth",
        "scrape",
        "watch",
    ];
    let arguments: Vec<_> =
        std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let (rounds, chosen): (Vec<_>, Vec<_>) =
        arguments.iter().partition(|argument| argument.parse::<usize>().is_ok());
    let (chosen, rows): (Vec<_>, Vec<_>) =
        chosen.into_iter().cloned().partition(|name| SECTIONS.contains(&name.as_str()));
    assert!(rows.is_empty() || !chosen.is_empty(), "the sections are {SECTIONS:?}");
    assert!(
        proxy::net::descriptors::raise_limit().unwrap() > 18_100,
        "raise the hard limit on open files to 20,000"
    );

    let (peers, absent): (Vec<_>, Vec<_>) =
        peers::Peer::ALL.into_iter().partition(|peer| peer.version().is_some());
    let rounds = rounds.first().map_or(9, |rounds| rounds.parse().unwrap());
    let versions: Vec<_> = peers.iter().filter_map(|peer| peer.version()).collect();
    println!(
        "Medians of {rounds} interleaved rounds, with (ranges) and [95% intervals]: {}.",
        versions.join(", ")
    );
    absent.iter().for_each(|peer| println!("{} is not installed, so it is left out.", peer.name()));

    let cores = peers::Cores::choose();
    let mut bench =
        table::Bench { cores, rounds, peers, rows, offered: Vec::new(), missed: Vec::new() };
    proxy::runtime::threads::runtime().unwrap().block_on(async {
        for section in SECTIONS
            .into_iter()
            .filter(|name| chosen.is_empty() || chosen.iter().any(|one| one == name))
        {
            match section {
                "accuracy" => bench.accuracy().await,
                "late" => bench.late().await,
                "burdens" => bench.burdens().await,
                "instructions" => bench.instructions().await,
                "prompts" => bench.prompts().await,
                "paced" => bench.paced().await,
                "saturated" => bench.saturated().await,
                "memory" => bench.memory().await,
                "growth" => bench.growth().await,
                "watch" => bench.watch().await,
                _ => bench.scrape().await,
            }
        }
    });
    bench.missed.iter().for_each(|name| eprintln!("missed: {name}"));
    if let Some(name) = bench.unknown_row() {
        eprintln!("no row has {name:?} in its name; there are {:?}", bench.offered);
        return std::process::ExitCode::FAILURE;
    }
    u8::from(!bench.missed.is_empty()).into()
}
