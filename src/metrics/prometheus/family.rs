//! A scrape's content, apart from any format.

use std::sync::Arc;
use std::time::SystemTime;

use crate::metrics::store::histogram::Histogram;

pub enum FamilyType {
    Counter,
    Gauge,
    /// With the bounds of its classic buckets.
    Histogram(Vec<f64>),
}

pub enum Value {
    Number(f64),
    Histogram(Box<Histogram>),
}

impl From<u64> for Value {
    fn from(count: u64) -> Self {
        Self::Number(count as f64)
    }
}

impl From<Histogram> for Value {
    fn from(histogram: Histogram) -> Self {
        Self::Histogram(Box::new(histogram))
    }
}

/// Which series this is.
#[derive(Clone, Default)]
pub struct SeriesId {
    pub labels: Vec<Arc<(String, String)>>,
    /// When it was zero, if it may first be scraped above that.
    pub created: Option<SystemTime>,
}

impl SeriesId {
    /// Adds a label. If a header label already has that name, it is renamed to `header_NAME`.
    pub fn with(&self, name: &str, value: &str) -> Self {
        let make_way = |label: &Arc<(String, String)>| match label.0 == name {
            true => Arc::new((format!("header_{name}"), label.1.clone())),
            false => Arc::clone(label),
        };
        let added = Arc::new((name.to_owned(), value.to_owned()));
        Self {
            labels: self.labels.iter().map(make_way).chain([added]).collect(),
            created: self.created,
        }
    }
}

pub struct Family {
    pub name: String,
    pub help: String,
    pub r#type: FamilyType,
    pub series: Vec<(SeriesId, Value)>,
}

impl Family {
    pub fn new(name: &str, r#type: FamilyType, help: &str) -> Self {
        Self { name: name.into(), help: help.into(), r#type, series: Vec::new() }
    }

    pub fn add(&mut self, id: SeriesId, value: impl Into<Value>) {
        // Only what counts up from zero has a creation time.
        let created = id.created.filter(|_| !matches!(self.r#type, FamilyType::Gauge));
        self.series.push((SeriesId { created, ..id }, value.into()));
    }

    /// Adds series, each given by its values of the `labels`.
    pub fn with_series<'a, const N: usize>(
        mut self,
        labels: [&str; N],
        series: impl IntoIterator<Item = ([&'a str; N], impl Into<Value>)>,
    ) -> Self {
        for (values, value) in series {
            let with = |id: SeriesId, (label, value): (&&str, &str)| id.with(label, value);
            self.add(labels.iter().zip(values).fold(SeriesId::default(), with), value);
        }
        self
    }

    /// Adds a histogram that exists only once it has a sample.
    pub fn add_if_used(&mut self, id: SeriesId, histogram: Histogram) {
        if let Some(created) = histogram.created {
            self.add(SeriesId { created: Some(created), ..id }, histogram);
        }
    }

    /// The bounds of its classic buckets.
    pub fn bounds(&self) -> &[f64] {
        match &self.r#type {
            FamilyType::Histogram(bounds) => bounds,
            _ => &[],
        }
    }
}
