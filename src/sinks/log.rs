//! Writes records on a thread of its own, so that a slow or full disk never holds up traffic.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use anyhow::{Context, Result};

use proxy::runtime::diagnostics::warn_rarely;
use record::Record;

/// A batch is written once it reaches this size, or as soon as no record is waiting.
const BATCH_BYTES: usize = 64 * 1024;

/// Records gather this long, so that each does not cost a worker a wake-up of this thread.
const GATHER: Duration = Duration::from_millis(50);

enum Message {
    Record(Arc<Record>),
    /// Answered once everything before it has been written.
    Flush(Sender<()>),
}

#[derive(Default)]
struct Backlog {
    /// Counted by hand: a bounded channel would take the memory of a full queue from the start.
    queued: AtomicUsize,
    lost: AtomicU64,
    wants_reopening: AtomicBool,
}

pub struct RequestLog {
    sender: Sender<Message>,
    capacity: usize,
    shared: Arc<Backlog>,
}

impl RequestLog {
    /// Appends to `path`. `-` is standard output.
    pub fn open(path: &Path, capacity: usize) -> Result<Self> {
        let output = Output::open(path)
            .with_context(|| format!("cannot open the request log {}", path.display()))?;
        Self::start(output, path.to_owned(), capacity)
    }

    fn start(output: Output, path: PathBuf, capacity: usize) -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let shared = Arc::new(Backlog::default());
        let writer = Writer { output, path, shared: Arc::clone(&shared), batch: Vec::new() };
        std::thread::Builder::new().name("request-log".into()).spawn(|| writer.run(receiver))?;
        Ok(Self { sender, capacity, shared })
    }

    pub fn write(&self, record: Arc<Record>) {
        let has_room = self.shared.queued.fetch_add(1, Relaxed) < self.capacity;
        if !has_room || self.sender.send(Message::Record(record)).is_err() {
            self.shared.queued.fetch_sub(1, Relaxed);
            self.shared.lost.fetch_add(1, Relaxed);
        }
    }

    pub fn is_behind(&self) -> bool {
        2 * self.shared.queued.load(Relaxed) > self.capacity
    }

    pub fn lost(&self) -> u64 {
        self.shared.lost.load(Relaxed)
    }

    pub fn reopen(&self) {
        self.shared.wants_reopening.store(true, Relaxed);
        self.flush(Duration::ZERO);
    }

    /// Waits for as long as records keep being written. Returns how many never were.
    pub fn finish(&self, patience: Duration) -> u64 {
        let mut waiting = usize::MAX;
        while !self.flush(patience) {
            let earlier = std::mem::replace(&mut waiting, self.shared.queued.load(Relaxed));
            if waiting == earlier {
                break;
            }
        }
        self.lost() + self.shared.queued.load(Relaxed) as u64
    }

    /// Returns whether everything was handled in time.
    pub fn flush(&self, patience: Duration) -> bool {
        let (done, wait) = mpsc::channel();
        self.sender.send(Message::Flush(done)).is_ok() && wait.recv_timeout(patience).is_ok()
    }
}

struct Output {
    sink: Box<dyn Write + Send>,
    /// The last line was cut short, so the next record must start on a new one.
    is_mid_line: bool,
}

impl Output {
    fn open(path: &Path) -> io::Result<Self> {
        if path == Path::new("-") {
            return Ok(Self { sink: Box::new(io::stdout()), is_mid_line: false });
        }
        let file = OpenOptions::new().create(true).append(true).open(path)?;
        let has_lines = file.metadata().is_ok_and(|found| found.is_file() && found.len() > 0);
        let is_mid_line = has_lines && last_byte(path).is_ok_and(|byte| byte != b'\n');
        Ok(Self { sink: Box::new(file), is_mid_line })
    }

    /// Returns how many bytes of `lines` were written.
    fn write(&mut self, lines: &[u8]) -> (usize, io::Result<()>) {
        let mut written = 0;
        let mut write_all = || {
            if self.is_mid_line {
                self.sink.write_all(b"\n")?;
                self.is_mid_line = false;
            }
            while written < lines.len() {
                match self.sink.write(&lines[written..]) {
                    Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Ok(count) => written += count,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    Err(error) => return Err(error),
                }
                self.is_mid_line = lines[written - 1] != b'\n';
            }
            self.sink.flush()
        };
        let result = write_all();
        (written, result)
    }
}

fn last_byte(path: &Path) -> io::Result<u8> {
    let mut file = File::open(path)?;
    let mut byte = [0];
    file.seek(SeekFrom::End(-1))?;
    file.read_exact(&mut byte).map(|()| byte[0])
}

struct Writer {
    output: Output,
    path: PathBuf,
    shared: Arc<Backlog>,
    batch: Vec<u8>,
}

impl Writer {
    fn run(mut self, receiver: Receiver<Message>) {
        proxy::runtime::threads::yield_to_traffic();
        while let Ok(first) = receiver.recv() {
            std::thread::sleep(GATHER);
            for message in [first].into_iter().chain(receiver.try_iter()) {
                match message {
                    Message::Record(record) => self.add(&record),
                    Message::Flush(done) => {
                        self.write_batch();
                        _ = done.send(());
                    }
                }
            }
            self.write_batch();
        }
    }

    fn add(&mut self, record: &Record) {
        proxy::runtime::threads::breathe();
        // Nothing in a record can fail to be written as JSON.
        _ = serde_json::to_writer(&mut self.batch, record);
        self.batch.push(b'\n');
        if self.batch.len() >= BATCH_BYTES {
            self.write_batch();
        }
    }

    fn write_batch(&mut self) {
        if self.shared.wants_reopening.swap(false, Relaxed) {
            match Output::open(&self.path) {
                Ok(output) => self.output = output,
                Err(error) => tracing::warn!(
                    "cannot reopen the request log, so the old file stays in use: {error}"
                ),
            }
        }
        if self.batch.is_empty() {
            return;
        }
        if let (written, Err(error)) = self.output.write(&self.batch) {
            let lost = memchr::memchr_iter(b'\n', &self.batch[written..]).count();
            self.shared.lost.fetch_add(lost as u64, Relaxed);
            warn_rarely("cannot write the request log, so records are being lost", &error);
        }
        self.shared.queued.fetch_sub(memchr::memchr_iter(b'\n', &self.batch).count(), Relaxed);
        self.batch.clear();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    const PATIENCE: Duration = Duration::from_secs(30);

    /// Takes as many bytes as it has room for. Holding its lock makes it hang.
    #[derive(Clone, Default)]
    struct Disk(Arc<Mutex<(Vec<u8>, usize)>>);

    impl Write for Disk {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let (stored, room) = &mut *self.0.lock().unwrap();
            let count = bytes.len().min(*room);
            *room -= count;
            stored.extend(&bytes[..count]);
            if count == 0 { Err(io::ErrorKind::StorageFull.into()) } else { Ok(count) }
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    fn log_on(disk: &Disk) -> RequestLog {
        let output = Output { sink: Box::new(disk.clone()), is_mid_line: false };
        RequestLog::start(output, PathBuf::new(), 10).unwrap()
    }

    fn whole_records(disk: &Disk) -> u64 {
        let text = String::from_utf8(disk.0.lock().unwrap().0.clone()).unwrap();
        text.lines().filter(|line| serde_json::from_str::<Record>(line).is_ok()).count() as u64
    }

    #[test]
    fn a_hung_disk_blocks_no_writer_and_every_record_is_accounted_for() {
        let disk = Disk::default();
        let log = log_on(&disk);
        let mut hung = disk.0.lock().unwrap();
        (0..1000).for_each(|_| log.write(Arc::default()));
        hung.1 = usize::MAX;
        drop(hung);
        assert!(log.flush(PATIENCE));
        assert!(log.lost() > 0);
        assert_eq!(whole_records(&disk) + log.lost(), 1000);
    }

    #[test]
    fn a_record_cut_by_a_full_disk_does_not_damage_the_next() {
        let disk = Disk::default();
        let log = log_on(&disk);
        for room in [20, usize::MAX] {
            disk.0.lock().unwrap().1 = room;
            log.write(Arc::default());
            assert!(log.flush(PATIENCE));
        }
        assert_eq!((whole_records(&disk), log.lost()), (1, 1));
    }
}
