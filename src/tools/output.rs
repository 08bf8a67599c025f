//! The files that the tools write. A slip on the command line must not cost the user a file, or a
//! long run. So only a file of the kind that the same flag writes is replaced, and only once there
//! is something to put in its place.

use std::fs::{File, Metadata};
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use findings::page::{self, Document};
use serde_json::{Value, json};

use crate::files::check_writable;

#[derive(Clone, Copy)]
pub enum Kind {
    Page,
    BenchLog,
    SimulatorTruth,
}

impl Kind {
    fn words(self) -> &'static str {
        match self {
            Self::Page => "a page that tokenclock wrote",
            Self::BenchLog => "a log that bench wrote",
            Self::SimulatorTruth => "a file of steps that simulate wrote",
        }
    }

    fn is_that_of(self, file: File) -> io::Result<bool> {
        let is_own_line: fn(&Value) -> bool = match self {
            Self::Page => {
                let mut start = Vec::new();
                file.take(1024).read_to_end(&mut start)?;
                return Ok(page::is_own_document(&start));
            }
            // A proxy that was under such a load has logged the same ids, but names its instance.
            Self::BenchLog => |line| {
                line["request_id"].as_str().is_some_and(|id| id.starts_with("bench-"))
                    && line["instance"].is_null()
            },
            Self::SimulatorTruth => |line| line["from_ms"].is_number() && line["to_ms"].is_number(),
        };
        let lines = serde_json::Deserializer::from_reader(BufReader::new(file)).into_iter();
        for (number, line) in lines.enumerate() {
            match line {
                Ok(line) if is_own_line(&line) => {}
                Err(error) if error.is_eof() && number > 0 => {}
                _ => return Ok(false),
            }
        }
        Ok(true)
    }
}

/// Replaces its file at the first write.
pub struct Output {
    path: PathBuf,
    file: Option<File>,
}

impl Output {
    /// Changes nothing yet. `others` are the command's other files, where `-` is standard input.
    pub fn new<'a>(
        path: &Path,
        kind: Kind,
        others: impl IntoIterator<Item = &'a Path>,
    ) -> Result<Self> {
        let name = path.display();
        check_writable(path).with_context(|| format!("cannot write {name}"))?;
        ensure!(
            !others.into_iter().any(|other| is_same_file(path, other)),
            "{name} is also an input or another output, and would be overwritten"
        );
        if path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0) {
            let is_own = File::open(path).and_then(|file| kind.is_that_of(file));
            ensure!(
                is_own.with_context(|| format!("cannot read {name}"))?,
                "{name} is not {}, and would be overwritten; name another file, or remove this one",
                kind.words()
            );
        }
        Ok(Self { path: path.into(), file: None })
    }

    /// Adds what every page has to its `data`.
    pub fn write_page(&self, document: Document, mut data: Value) -> Result<()> {
        (data["cautions"], data["runbook"]) =
            (json!(base::cautions::so_far()), json!(crate::runbook::sections()));
        std::fs::write(&self.path, page::self_contained(document, &data)?)
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.file {
            Some(file) => file,
            unopened => unopened.insert(File::create(&self.path)?),
        }
        .write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn is_same_file(output: &Path, other: &Path) -> bool {
    let identity = |found: io::Result<Metadata>| {
        found.ok().filter(Metadata::is_file).map(|found| (found.dev(), found.ino()))
    };
    let standard_input = || File::from(io::stdin().as_fd().try_clone_to_owned()?).metadata();
    let place = |path: &Path| {
        let path = std::path::absolute(path).ok()?;
        Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
    };
    match identity(output.metadata()) {
        None => !output.exists() && place(output) == place(other),
        own if other == "-" => own == identity(standard_input()),
        own => own == identity(other.metadata()),
    }
}
