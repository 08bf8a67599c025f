//! Lenient, borrowing access to JSON events. Each is read once, by `scan`, and no tree is built.

mod pattern;
mod scan;
mod text;

use std::borrow::Cow;
use std::cell::Cell;

use smallvec::SmallVec;

pub(crate) use self::pattern::Pattern;
use self::scan::{Look, Node};
pub use self::text::Text;
use base::config::Limits;
use record::Unmeasured;

pub const LARGEST_BATCH: usize = Limits::LARGEST_BATCH;
/// An index that has grown past this many nodes is not kept for the next event.
const MOST_SPARE_NODES: usize = 1024;

thread_local!(static SPARE_NODES: Cell<Vec<Node>> = const { Cell::new(Vec::new()) });

/// A text, and where its values lie. If it is not JSON, it has none.
pub struct Document<'a> {
    text: Cow<'a, str>,
    nodes: Vec<Node>,
}

/// Invalid UTF-8 is replaced, as clients replace it.
pub fn utf8(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map_or_else(|_| String::from_utf8_lossy(bytes), Cow::Borrowed)
}

impl<'a> Document<'a> {
    pub fn read(bytes: &'a [u8]) -> Self {
        let text = utf8(bytes);
        let mut nodes = SPARE_NODES.take();
        if scan::scan(text.as_bytes(), &mut nodes).is_none() {
            nodes.clear();
        }
        Self { text, nodes }
    }

    pub fn root(&self) -> Raw<'_> {
        self.nodes.first().map_or_else(Raw::default, |node| Raw::at(self, node, 0))
    }

    /// Reads it as an object.
    pub fn parse<'s, T: FromJson<'s>>(&'s self) -> Result<T, Unmeasured> {
        self.root().object().ok_or(Unmeasured::MalformedReply)
    }

    /// Reads it as an object, or an array of objects.
    pub fn parse_each<'s, T: FromJson<'s>>(&'s self) -> Result<Vec<T>, Unmeasured> {
        match List::from_json(self.root()) {
            Some(List(each)) => Ok(each.into_vec()),
            None => Ok(vec![self.parse()?]),
        }
    }

    #[inline]
    fn part(&self, [from, to]: [u32; 2]) -> &str {
        self.text.get(from as usize..to as usize).unwrap_or_default()
    }
}

impl Drop for Document<'_> {
    fn drop(&mut self) {
        keep_spare(std::mem::take(&mut self.nodes));
    }
}

fn keep_spare(mut nodes: Vec<Node>) {
    if nodes.capacity() <= MOST_SPARE_NODES {
        nodes.clear();
        SPARE_NODES.set(nodes);
    }
}

/// What can be made of a value that is present. `None` if the value is of another type.
pub trait FromJson<'a>: Sized {
    fn from_json(value: Raw<'a>) -> Option<Self>;
}

/// Declares a struct of optional members that borrows from a document.
macro_rules! members {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident<$lifetime:lifetime> {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty),+ $(,)?
    }) => {
        $(#[$meta])*
        #[derive(Default)]
        $visibility struct $name<$lifetime> { $($(#[$field_meta])* $field_visibility $field: $type),+ }

        impl<$lifetime> $crate::dialect::json::FromJson<$lifetime> for $name<$lifetime> {
            #[inline]
            fn from_json(object: $crate::dialect::json::Raw<$lifetime>) -> Option<Self> {
                use $crate::dialect::json::{FromJson, Members, member_name};
                let mut found = Self::default();
                for (name, value) in Members::from_json(object)?.by_bytes() {
                    $(if name == const { member_name(stringify!($field)) } {
                        found.$field = FromJson::from_json(value)?;
                        continue;
                    })+
                }
                Some(found)
            }
        }
    };
}

pub(super) use members;

/// A field whose name is a keyword has a prefix that its member has not.
pub const fn member_name(field: &str) -> &[u8] {
    match field.as_bytes() {
        [b'r', b'#', name @ ..] | name => name,
    }
}

impl<'a> FromJson<'a> for Raw<'a> {
    fn from_json(value: Self) -> Option<Self> {
        Some(value)
    }
}

impl<'a, T: FromJson<'a>> FromJson<'a> for Option<T> {
    #[inline]
    fn from_json(value: Raw<'a>) -> Option<Self> {
        T::from_json(value).map(Some)
    }
}

/// An array that is refused if it is longer than any batch, since each element takes far more
/// memory parsed than as text.
#[derive(Default)]
pub struct List<T>(pub SmallVec<[T; 1]>);

impl<'a, T: FromJson<'a>> FromJson<'a> for List<T> {
    #[inline]
    fn from_json(array: Raw<'a>) -> Option<Self> {
        (array.first_byte() == b'[').then_some(())?;
        let mut list = SmallVec::new();
        for (_, element) in array.contents() {
            (list.len() < LARGEST_BATCH).then_some(())?;
            list.push(T::from_json(element)?);
        }
        Some(Self(list))
    }
}

/// The members of an object that are not null, for objects whose names are not known beforehand.
#[derive(Clone, Copy, Default)]
pub struct Members<'a>(Raw<'a>);

impl<'a> FromJson<'a> for Members<'a> {
    #[inline]
    fn from_json(object: Raw<'a>) -> Option<Self> {
        (object.first_byte() == b'{').then_some(Self(object))
    }
}

impl<'a> Members<'a> {
    #[inline]
    pub fn by_bytes(self) -> impl Iterator<Item = (&'a [u8], Raw<'a>)> {
        self.0.contents()
    }

    #[inline]
    pub fn each(self) -> impl Iterator<Item = (&'a str, Raw<'a>)> {
        self.0.contents().filter_map(|(_, value)| {
            let (document, node) = value.node(Look::Glance)?;
            Some((document.part(node.name), value))
        })
    }

    #[inline]
    pub fn get(self, wanted: &str) -> Raw<'a> {
        let found = self.by_bytes().find(|(name, _)| *name == wanted.as_bytes());
        found.map_or_else(Raw::default, |(_, value)| value)
    }
}

pub fn is_done(event: &[u8]) -> bool {
    event.first() != Some(&b'{') && event.trim_ascii() == b"[DONE]"
}

/// A value of any type, left as it was sent. Absent, null and ill-typed values all read as nothing.
#[derive(Clone, Copy, Default)]
pub struct Raw<'a> {
    document: Option<&'a Document<'a>>,
    position: u32,
    /// The first byte of its text, which tells its type. Zero if it is absent or null.
    first_byte: u8,
}

impl<'a> Raw<'a> {
    #[inline]
    fn at(document: &'a Document<'a>, node: &Node, position: u32) -> Self {
        match document.text.as_bytes().get(node.span[0] as usize) {
            None | Some(b'n') => Self::default(),
            Some(&first_byte) => Self { document: Some(document), position, first_byte },
        }
    }

    /// Notes how much of the value is about to be used, which a `Pattern` rests on.
    #[inline]
    fn node(self, look: Look) -> Option<(&'a Document<'a>, &'a Node)> {
        let document = self.document?;
        let node = document.nodes.get(self.position as usize)?;
        if look > node.look.get() {
            node.look.set(look);
        }
        Some((document, node))
    }

    /// The values that lie directly in it, each with its name if it has one.
    #[inline]
    fn contents(self) -> impl Iterator<Item = (&'a [u8], Self)> {
        let end = self.node(Look::Inside).map_or(0, |(_, own)| own.next);
        let mut position = self.position + 1;
        std::iter::from_fn(move || {
            let document = self.document.filter(|_| position < end)?;
            let node = document.nodes.get(position as usize)?;
            let name =
                document.text.as_bytes().get(node.name[0] as usize..node.name[1] as usize)?;
            Some((name, Self::at(document, node, std::mem::replace(&mut position, node.next))))
        })
    }

    #[inline]
    pub fn first_byte(self) -> u8 {
        self.first_byte
    }

    #[inline]
    pub fn json(self) -> &'a str {
        self.node(Look::Whole).map_or("", |(document, node)| document.part(node.span))
    }

    #[inline]
    pub fn is_present(self) -> bool {
        self.document.is_some()
    }

    /// Present, and not `false` or empty.
    #[inline]
    pub fn is_set(self) -> bool {
        match self.first_byte {
            0 | b'f' => false,
            b'"' | b'{' | b'[' => {
                let inner = self.json().get(1..self.json().len() - 1).unwrap_or_default();
                !if self.first_byte == b'"' { inner } else { inner.trim_ascii() }.is_empty()
            }
            _ => true,
        }
    }

    pub fn flag(self) -> Option<bool> {
        matches!(self.first_byte, b't' | b'f').then_some(self.first_byte == b't')
    }

    /// A whole number, also when it is written as `2.0` or `"2"`, as Python servers accept it.
    #[inline]
    pub fn count(self) -> Option<u32> {
        self.document?;
        if let [digit @ b'0'..=b'9'] = self.json().as_bytes() {
            return Some(u32::from(digit - b'0'));
        }
        let digits = self.word().unwrap_or(self.json());
        digits.strip_suffix(".0").unwrap_or(digits).parse().ok()
    }

    /// A non-empty string, with any escapes left in it. For names that we compare.
    #[inline]
    pub fn word(self) -> Option<&'a str> {
        (self.first_byte == b'"').then_some(())?;
        let (document, &Node { span: [from, to], .. }) = self.node(Look::Whole)?;
        Some(document.part([from + 1, to - 1])).filter(|word| !word.is_empty())
    }

    #[inline]
    pub fn text(self) -> Option<Text<'a>> {
        (self.first_byte == b'"').then(|| Text::Json(self.json()))
    }

    pub fn string(self) -> Option<String> {
        Some(String::from_utf8_lossy(&self.text()?.bytes()).into_owned())
    }

    #[inline]
    pub fn object<T: FromJson<'a>>(self) -> Option<T> {
        (self.first_byte == b'{').then(|| T::from_json(self))?
    }

    /// One member of an object. If the name is repeated the last counts, as it does in `members!`.
    #[inline]
    pub fn member(self, wanted: &str) -> Self {
        let members = self.object::<Members>().unwrap_or_default().by_bytes();
        let found = members.filter(|(name, _)| *name == wanted.as_bytes()).last();
        found.map_or_else(Self::default, |(_, value)| value)
    }

    /// The elements of an array.
    #[inline]
    pub fn elements(self) -> impl Iterator<Item = Self> {
        let array = if self.first_byte == b'[' { self } else { Self::default() };
        array.contents().map(|(_, element)| element)
    }

    /// The elements of an array that is no longer than a batch, or the value itself if it is
    /// something else.
    pub fn items(self) -> Vec<Self> {
        match self.first_byte {
            0 => Vec::new(),
            b'[' => List::from_json(self).map(|List(items)| items.into_vec()).unwrap_or_default(),
            _ => vec![self],
        }
    }

    /// The length of a non-empty array.
    #[inline]
    pub fn length(self) -> Option<u32> {
        (self.first_byte == b'[').then_some(())?;
        u32::try_from(self.elements().count()).ok().filter(|length| *length > 0)
    }
}
