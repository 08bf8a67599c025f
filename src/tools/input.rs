//! Opens the text files that users give us, however they were saved.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

/// Reads a file, the files of a folder one after another, or, for `-`, standard input. Undoes gzip. Text with a
/// byte-order mark, such as the UTF-16 that PowerShell's `>` writes, is given as plain UTF-8.
pub fn open(path: &Path) -> Result<Box<dyn BufRead>> {
    decode(path, source(path))
}

/// Likewise, but a read that has to wait fails once `is_abandoned` is set.
pub fn open_until(path: &Path, is_abandoned: &Arc<AtomicBool>) -> Result<Box<dyn BufRead>> {
    let ((sender, blocks), own_path) = (mpsc::sync_channel(2), path.to_owned());
    std::thread::spawn(move || {
        let pass_on = || {
            let mut source = source(&own_path)?;
            let mut block = [0; 1 << 16];
            while let count @ 1.. = source.read(&mut block)?
                && sender.send(Ok(block[..count].to_vec())).is_ok()
            {}
            Ok(())
        };
        if let Err(error) = pass_on() {
            _ = sender.send(Err(error));
        }
    });
    let current = Cursor::default();
    let is_abandoned = Arc::clone(is_abandoned);
    decode(path, Ok(Box::new(Abandonable { blocks, current, is_abandoned })))
}

fn source(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(match path {
        _ if path == "-" => Box::new(io::stdin()),
        _ if path.is_dir() => Box::new(Folder::new(path)?),
        _ => Box::new(File::open(path)?),
    })
}

/// The JSON files of a folder in the order of their names, as WEKA publishes its trace. One is open at a time.
struct Folder {
    files: std::vec::IntoIter<PathBuf>,
    current: Box<dyn Read>,
}

impl Folder {
    fn new(path: &Path) -> io::Result<Self> {
        let is_json = |name: &str| {
            let name = name.to_lowercase();
            !name.starts_with('.')
                && [".json", ".jsonl"].iter().any(|end| name.trim_end_matches(".gz").ends_with(end))
        };
        let mut files =
            path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        files.retain(|file| {
            file.is_file() && file.file_name().is_some_and(|name| is_json(&name.to_string_lossy()))
        });
        files.sort();
        if files.is_empty() {
            return Err(io::Error::other("it is a folder with no .json or .jsonl file"));
        }
        Ok(Self { files: files.into_iter(), current: Box::new(io::empty()) })
    }
}

impl Read for Folder {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.current.read(out)?;
            let Some(file) = (count == 0 && !out.is_empty()).then(|| self.files.next()).flatten()
            else {
                return Ok(count);
            };
            let next = open(&file).map_err(|error| io::Error::other(format!("{error:#}")))?;
            self.current = Box::new(next.chain(&b"\n"[..]));
        }
    }
}

fn decode(path: &Path, source: io::Result<Box<dyn Read>>) -> Result<Box<dyn BufRead>> {
    let prepare = || -> Result<Box<dyn BufRead>> {
        let mut reader: Box<dyn BufRead> = Box::new(BufReader::with_capacity(1 << 16, source?));
        if reader.fill_buf()?.starts_with(b"\x1F\x8B") {
            reader = Box::new(BufReader::new(MultiGzDecoder::new(reader)));
        }
        let text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(reader);
        Ok(Box::new(BufReader::with_capacity(1 << 16, text)))
    };
    prepare().with_context(|| format!("cannot read {}", name(path)))
}

pub fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

/// A source that a thread of its own reads, since nothing can interrupt a read from a quiet pipe.
struct Abandonable {
    blocks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    is_abandoned: Arc<AtomicBool>,
}

impl Read for Abandonable {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.current.fill_buf()?.is_empty() {
            match self.blocks.recv_timeout(Duration::from_millis(50)) {
                Ok(block) => self.current = Cursor::new(block?),
                Err(RecvTimeoutError::Disconnected) => break,
                Err(_) if self.is_abandoned.load(Relaxed) => {
                    return Err(io::Error::other("it is no longer wanted"));
                }
                Err(_) => {}
            }
        }
        self.current.read(out)
    }
}
