//! Opens the text files that users give us, however they were saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail};
use flate2::bufread::MultiGzDecoder;

/// Reads a file or, for `-`, standard input. Undoes gzip, and skips a byte-order mark.
pub fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    let prepare = || -> Result<Box<dyn BufRead>> {
        let source: Box<dyn Read> = if path == Path::new("-") {
            Box::new(io::stdin())
        } else {
            Box::new(File::open(path)?)
        };
        let mut reader: Box<dyn BufRead> = Box::new(BufReader::with_capacity(1 << 16, source));
        if reader.fill_buf()?.starts_with(b"\x1F\x8B") {
            reader = Box::new(BufReader::new(MultiGzDecoder::new(reader)));
        }
        match reader.fill_buf()? {
            [0xEF, 0xBB, 0xBF, ..] => reader.consume(3),
            [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => bail!("it is UTF-16; save it as UTF-8"),
            _ => {}
        }
        Ok(reader)
    };
    prepare().with_context(|| format!("cannot read {}", name(path)))
}

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// A slip on the command line must not cost the user a file, or a long run.
pub fn check_output<'a>(
    output: Option<&Path>,
    others: impl IntoIterator<Item = &'a Path>,
) -> Result<()> {
    use std::os::unix::fs::MetadataExt;

    if let Some(output) = output
        && output.parent().is_some_and(|folder| folder != "" && !folder.is_dir())
    {
        bail!("cannot write {}: its folder does not exist", output.display());
    }
    let identity = |path: &Path| {
        path.metadata().ok().filter(|found| found.is_file()).map(|found| (found.dev(), found.ino()))
    };
    let Some(output) = output.filter(|path| identity(path).is_some()) else { return Ok(()) };
    match others.into_iter().any(|other| identity(other) == identity(output)) {
        true => bail!("{} is also an input, and would be overwritten", output.display()),
        false => Ok(()),
    }
}
