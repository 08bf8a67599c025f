//! Tells apart the instances that ran on one host at one time. By default all of them have the host's name, and would
//! pass for one replica.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::SystemTime;

use record::Record;

const MOST_NAMES: usize = 1 << 16;
const MOST_PORTS: usize = 64;

/// By an instance's name and admin port, the time from its first request to its last.
#[derive(Default)]
pub struct Namesakes(BTreeMap<String, BTreeMap<u16, Range<SystemTime>>>);

impl Namesakes {
    pub fn add(&mut self, record: &Record) {
        let Some((name, port)) = record.instance.as_ref().zip(record.admin_port) else { return };
        if self.0.len() < MOST_NAMES && !self.0.contains_key(name) {
            self.0.insert(name.clone(), BTreeMap::new());
        }
        let ports = self.0.get_mut(name);
        if let Some(ports) = ports.filter(|it| it.len() < MOST_PORTS || it.contains_key(&port)) {
            let life = ports.entry(port).or_insert(record.start.0..record.ended());
            *life = life.start.min(record.start.0)..life.end.max(record.ended());
        }
    }

    /// Once all records have been added: appends the port to a name that another instance had at the same time.
    pub fn rename(&self, record: &mut Record) {
        let Some((name, port)) = record.instance.as_mut().zip(record.admin_port) else { return };
        let Some((ports, own)) = self.0.get(name).and_then(|it| Some((it, it.get(&port)?))) else {
            return;
        };
        let overlaps = |life: &Range<SystemTime>| life.start < own.end && own.start < life.end;
        if ports.iter().any(|(other, life)| *other != port && overlaps(life)) {
            *name = format!("{name}:{port}");
        }
    }
}
