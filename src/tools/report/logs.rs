//! Reads several logs as one.

use std::path::PathBuf;

use anyhow::Result;

use super::moves::{Moves, Turns};
use crate::tools::log;
use base::tell;
use record::Record;

pub struct Logs<'a> {
    files: &'a [PathBuf],
    turns: Turns,
    /// Known in a second reading.
    moves: Option<Moves>,
}

impl<'a> Logs<'a> {
    /// Runs `work`, which reads the logs once. That a session moved between replicas shows only when all of them have
    /// been read, and then `work` is run again.
    pub fn settle<T>(
        files: &'a [PathBuf],
        mut work: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let mut logs = Self { files, turns: Turns::default(), moves: None };
        let first = work(&mut logs)?;
        let moves = std::mem::take(&mut logs.turns).moves();
        if moves.is_empty() {
            return Ok(first);
        }
        if !files.iter().all(|file| file.is_file()) {
            tell!(
                "note: some sessions moved between replicas; name the logs as files to have those cache misses counted"
            );
            return Ok(first);
        }
        drop(first);
        work(&mut Self { moves: Some(moves), ..logs })
    }

    /// Returns how many lines were skipped.
    pub fn read(&mut self, mut take: impl FnMut(Record) -> Result<()>) -> Result<u64> {
        let read = |file: &PathBuf| {
            log::read(file, self.moves.is_none(), |mut record| {
                match &self.moves {
                    Some(moves) => moves.apply(&mut record),
                    None => self.turns.note(&record),
                }
                take(record)
            })
        };
        self.files.iter().map(read).sum()
    }
}
