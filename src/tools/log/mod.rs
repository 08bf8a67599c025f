//! Reads the request logs of a fleet as one log.
//!
//! 1. `file` reads each input line by line, and `wrapping` finds the records in whatever a log system put around them.
//! 2. `sorting` puts all records in the order of their starts, and drops those that occur twice. So the order of the
//!    lines changes no result, and the steps after it need to remember only the recent past.
//! 3. `namesakes` tells the instances of one host apart, and `hops` joins the records that several instances wrote about one request.
//! 4. `moves` follows sessions from one replica to another, and counts the cache misses that this caused.

mod command;
mod file;
mod hops;
mod moves;
mod namesakes;
mod sorting;
mod wrapping;

use std::path::PathBuf;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};

pub use command::{Options, run};
pub use file::lines;
use record::Record;

/// Gives each request to `take`, in the order of their ends. Returns how many lines were skipped.
pub fn read(files: &[PathBuf], mut take: impl FnMut(Record)) -> Result<u64> {
    // It hides itself where standard error is no terminal.
    let style = ProgressStyle::with_template("{spinner} {human_pos} records {msg}, {elapsed}")?;
    let bar = ProgressBar::new_spinner()
        .with_style(style)
        .with_finish(indicatif::ProgressFinish::AndClear);
    let (mut sorter, mut skipped) = (sorting::Sorter::default(), 0);
    let mut namesakes = namesakes::Namesakes::default();
    bar.set_message("read");
    for path in files {
        skipped += file::read(path, &bar, |record| {
            namesakes.add(&record);
            sorter.add(record)
        })?;
    }
    bar.set_message(format!("of {} counted", findings::text::thousands(bar.position())));
    bar.set_position(0);
    let (mut hops, mut moves) = (hops::Hops::default(), moves::Moves::default());
    let mut pass_on = |mut record| {
        moves.follow(&mut record);
        take(record);
    };
    sorter.finish(|mut record| {
        bar.inc(1);
        namesakes.rename(&mut record);
        hops.add(record, &mut pass_on);
    })?;
    let unjoined = hops.finish(&mut pass_on);
    if unjoined > 0 {
        bar.suspend(|| base::caution!("warning: {unjoined} replies are in the logs of two instances but could not be joined, so they count twice. Those hosts' clocks may be over five seconds apart; leave out the log of the instance before the router"));
    }
    Ok(skipped)
}
