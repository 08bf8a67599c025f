//! A multipart form. Only a few short fields are kept: a file passes through a small window.

use memchr::memmem;

use super::Parsed;
use record::Unmeasured;

/// The most that is buffered of a part's headers, of a field that is kept, or of anything else.
const WINDOW: usize = 8 * 1024;

#[derive(Debug, Default, PartialEq)]
pub struct Form {
    fields: Vec<(&'static str, String)>,
    /// The size of the form as it was sent.
    pub length: usize,
}

impl Form {
    pub fn field(&self, wanted: &str) -> Option<&str> {
        self.fields.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.as_str())
    }
}

#[derive(Clone, Copy)]
enum Place {
    /// With the field's name, if it is kept.
    Value(Option<&'static str>),
    Headers,
    Epilogue,
}

pub struct FormFields {
    wanted: &'static [&'static str],
    delimiter: memmem::Finder<'static>,
    place: Place,
    window: Vec<u8>,
    form: Form,
}

/// A parameter of a header, such as the `b` of `multipart/form-data; boundary="b"`.
fn parameter<'a>(header: &'a str, wanted: &str) -> Option<&'a str> {
    let mut parameters = header.split(';').filter_map(|each| each.split_once('='));
    let (_, value) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?;
    Some(value.trim().trim_matches('"'))
}

impl FormFields {
    pub fn new(content_type: &str, wanted: &'static [&'static str]) -> Result<Self, Unmeasured> {
        let boundary = parameter(content_type, "boundary").ok_or(Unmeasured::UnsupportedFormat)?;
        Ok(Self {
            wanted,
            delimiter: memmem::Finder::new(&format!("\r\n--{boundary}")).into_owned(),
            place: Place::Value(None),
            // The first delimiter needs no line end before it.
            window: b"\r\n".into(),
            form: Form::default(),
        })
    }

    /// Emits the form at its closing delimiter, since a field may follow a file.
    pub fn push(&mut self, bytes: &[u8], mut emit: impl FnMut(&Form) -> Parsed) -> Parsed {
        for piece in bytes.chunks(WINDOW) {
            self.window.extend_from_slice(piece);
            while let Some(used) = self.advance()? {
                self.window.drain(..used);
                self.form.length += used;
                if matches!(self.place, Place::Epilogue) {
                    // The line end that was put in front stands in for the two closing dashes.
                    return emit(&self.form);
                }
            }
        }
        Ok(())
    }

    /// Reads the start of the window. Returns how much that used, or `None` if more must come.
    fn advance(&mut self) -> Result<Option<usize>, Unmeasured> {
        let delimiter = self.delimiter.needle().len();
        match self.place {
            Place::Epilogue => self.window.clear(),
            Place::Headers if self.window.starts_with(b"--") => {
                self.place = Place::Epilogue;
                return Ok(Some(0));
            }
            Place::Headers => {
                if let Some(end) = self.within_window(memmem::find(&self.window, b"\r\n\r\n"), 4)? {
                    self.place = Place::Value(self.wanted_name(&self.window[..end]));
                    return Ok(Some(end + 4));
                }
            }
            Place::Value(Some(name)) => {
                if let Some(end) =
                    self.within_window(self.delimiter.find(&self.window), delimiter)?
                {
                    self.form.fields.retain(|(earlier, _)| *earlier != name);
                    self.form
                        .fields
                        .push((name, String::from_utf8_lossy(&self.window[..end]).into()));
                    self.place = Place::Headers;
                    return Ok(Some(end + delimiter));
                }
            }
            Place::Value(None) => {
                if let Some(end) = self.delimiter.find(&self.window) {
                    self.place = Place::Headers;
                    return Ok(Some(end + delimiter));
                }
                // The tail may begin a delimiter.
                return Ok(self.window.len().checked_sub(delimiter).filter(|passed| *passed > 0));
            }
        }
        Ok(None)
    }

    /// Refuses what is too long to buffer, given where its end mark of `mark` bytes was found.
    fn within_window(&self, end: Option<usize>, mark: usize) -> Result<Option<usize>, Unmeasured> {
        let least = end.unwrap_or(self.window.len().saturating_sub(mark));
        if least > WINDOW { Err(Unmeasured::EventTooLarge) } else { Ok(end) }
    }

    fn wanted_name(&self, headers: &[u8]) -> Option<&'static str> {
        let headers = String::from_utf8_lossy(headers);
        let mut headers = headers.lines().filter_map(|line| line.split_once(':'));
        let (_, value) =
            headers.find(|(name, _)| name.eq_ignore_ascii_case("content-disposition"))?;
        let name = parameter(value, "name")?;
        self.wanted.iter().copied().find(|wanted| *wanted == name)
    }
}
