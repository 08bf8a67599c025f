//! The `import` command: writes whatever `report` can read as one plain request log.

use std::io::{BufWriter, ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

#[derive(clap::Args)]
pub struct Options {
    /// What `vllm bench serve --save-detailed` saved, AIPerf's profile_export.jsonl, or a fleet's logs; plain or gzipped
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut out = BufWriter::new(std::io::stdout().lock());
    let (mut written, mut has_records) = (Ok(()), false);
    super::read(&options.files, |record| {
        has_records = true;
        if written.is_ok() {
            written = serde_json::to_writer(&mut out, &record)
                .map_err(Into::into)
                .and_then(|()| writeln!(out));
        }
    })?;
    ensure!(
        has_records,
        "the input is neither a result of `vllm bench serve --save-detailed`, nor AIPerf's profile_export.jsonl, nor a request log"
    );
    match written.and_then(|()| out.flush()) {
        // Whoever reads our output, such as `head`, has seen enough.
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write the log"),
    }
}
