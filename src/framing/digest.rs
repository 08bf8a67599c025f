//! Hashes a prompt in blocks as it passes, so that what it shares with others can be found without its text.
//!
//! Only what the model reads is hashed: the strings, and not the JSON around them. So a client may change its
//! spacing, move a cache marker, or wrap a text in a list of parts, and the hashes stay the same.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3;

/// About 250 tokens.
const BLOCK_BYTES: usize = 1024;
const MOST_BLOCKS: usize = 16 * 1024;
/// A string's start is held until it is known what the string is.
const HEAD_BYTES: usize = 32;
const LONGEST_SESSION: usize = 512;
/// Claude Code begins its system prompt with this. It differs in each request, and servers drop it.
const BILLING_NOTE: &[u8] = b"x-anthropic-billing-header";

/// Without it, a hash could be checked against a guess of the text.
static KEY: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));

/// In the order in which a model reads them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Tools,
    System,
    /// By its position in the request's list. A plain prompt is the only one.
    Message(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub section: Section,
    pub hash: u64,
    /// Of text, so not of an image.
    pub bytes: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Digest {
    /// Empty if there were too many.
    pub blocks: Vec<Block>,
    pub text_bytes: usize,
    /// The model reads more than this text: an image, or a conversation that the server keeps.
    pub has_more: bool,
    /// It is a list of messages with roles.
    pub is_conversation: bool,
    /// The client's own id, if the body has one.
    pub session: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Member {
    Prompt(Section),
    Session,
    Metadata,
    Reference,
    Other,
}

/// What the string that is passing is.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Name,
    Text,
    Media,
    Session,
    Ignored,
}

pub struct Digester {
    digest: Digest,
    member: Member,
    /// A bit for each open bracket inside the member, set for an object. The lowest is the innermost.
    brackets: u128,
    depth: usize,
    expects_name: bool,
    /// Of the innermost member.
    name: SmallVec<[u8; HEAD_BYTES]>,
    role: Role,
    head: SmallVec<[u8; HEAD_BYTES]>,
    is_past_head: bool,
    hasher: Xxh3,
    /// The bytes in the block so far, and those of them that are text.
    filled: [usize; 2],
    /// Where the blocks of the current message begin.
    message_start: usize,
    is_system_message: bool,
}

impl Default for Digester {
    fn default() -> Self {
        Self {
            digest: Digest::default(),
            member: Member::Other,
            brackets: 0,
            depth: 0,
            expects_name: false,
            name: SmallVec::new(),
            role: Role::Ignored,
            head: SmallVec::new(),
            is_past_head: false,
            hasher: Xxh3::with_seed(*KEY),
            filled: [0; 2],
            message_start: 0,
            is_system_message: false,
        }
    }
}

impl Digester {
    /// The value of a top-level member follows. `is_prompt` if the dialect says so.
    pub fn begin(&mut self, name: &[u8], is_prompt: bool) {
        self.member = match name {
            b"tools" | b"functions" => Member::Prompt(Section::Tools),
            b"system" | b"instructions" => Member::Prompt(Section::System),
            _ if is_prompt => Member::Prompt(Section::Message(0)),
            b"session_id" | b"prompt_cache_key" => Member::Session,
            b"metadata" => Member::Metadata,
            b"previous_response_id" | b"conversation" | b"images" | b"image_data" => {
                Member::Reference
            }
            _ => Member::Other,
        };
        self.name.clear();
        (self.depth, self.expects_name, self.message_start) = (0, false, self.digest.blocks.len());
    }

    pub fn end(&mut self) {
        self.end_message();
        self.member = Member::Other;
    }

    /// A byte outside any string, or the quote that opens one.
    pub fn step(&mut self, byte: u8) {
        match byte {
            b'"' => self.begin_string(),
            b'{' | b'[' => {
                self.brackets = self.brackets << 1 | u128::from(byte == b'{');
                (self.depth, self.expects_name) = (self.depth + 1, byte == b'{');
            }
            b'}' | b']' => {
                (self.brackets, self.depth) = (self.brackets >> 1, self.depth.saturating_sub(1));
            }
            b',' => {
                self.expects_name = self.brackets & 1 == 1;
                if let Member::Prompt(Section::Message(position)) = self.member
                    && self.depth == 1
                    && self.filled[0] + self.digest.blocks.len() > self.message_start
                {
                    self.end_message();
                    self.member = Member::Prompt(Section::Message(position.saturating_add(1)));
                }
            }
            _ => {}
        }
    }

    fn begin_string(&mut self) {
        self.head.clear();
        self.is_past_head = false;
        self.role = match (self.member, &self.name[..]) {
            _ if std::mem::take(&mut self.expects_name) => Role::Name,
            (Member::Prompt(Section::Tools), b"type" | b"ttl") => Role::Ignored,
            (Member::Prompt(Section::Tools), _) => Role::Text,
            (Member::Prompt(_), b"url" | b"image_url" | b"data" | b"file_data" | b"images") => {
                Role::Media
            }
            (Member::Prompt(_), b"type" | b"ttl" | b"id" | b"status" | b"media_type") => {
                Role::Ignored
            }
            (Member::Prompt(_), b"signature" | b"encrypted_content") => Role::Ignored,
            (Member::Prompt(_), _) => Role::Text,
            (Member::Session, _) | (Member::Metadata, b"user_id" | b"session_id") => Role::Session,
            _ => Role::Ignored,
        };
        let refers = self.member == Member::Reference;
        self.digest.has_more |= refers || self.role == Role::Media;
    }

    /// More of the open string, as it was sent.
    pub fn string(&mut self, mut bytes: &[u8]) {
        if self.role == Role::Ignored {
            return;
        }
        if !self.is_past_head {
            let room = if self.role == Role::Session { LONGEST_SESSION } else { HEAD_BYTES };
            let (start, rest) = bytes.split_at(bytes.len().min(room - self.head.len()));
            self.head.extend_from_slice(start);
            if rest.is_empty() || matches!(self.role, Role::Name | Role::Session) {
                return;
            }
            self.release_head();
            bytes = rest;
        }
        self.hash(bytes);
    }

    pub fn end_string(&mut self) {
        match self.role {
            Role::Name => {
                self.name = self.head.clone();
                // A tool's schema is mostly names.
                let is_marker = matches!(&self.name[..], b"cache_control" | b"type" | b"ttl");
                if self.member == Member::Prompt(Section::Tools) && !is_marker {
                    self.role = Role::Text;
                    self.release_head();
                }
            }
            Role::Session => {
                self.digest.session = self.named_session().or(self.digest.session.take())
            }
            Role::Text | Role::Media if !self.is_past_head => {
                if &self.name[..] == b"role" && self.depth == 2 {
                    self.digest.is_conversation = true;
                    self.is_system_message = matches!(&self.head[..], b"system" | b"developer");
                }
                self.release_head();
            }
            _ => {}
        }
    }

    /// Claude Code puts it inside `user_id`, after the word `session`.
    fn named_session(&self) -> Option<String> {
        let text = String::from_utf8_lossy(&self.head);
        let id = match &self.name[..] {
            b"user_id" => text
                .split_once("session_")?
                .1
                .trim_start_matches("id")
                .trim_start_matches(['\\', '"', ':', ' ']),
            _ => &text,
        };
        id.split('\\').next().filter(|id| !id.is_empty()).map(str::to_owned)
    }

    fn release_head(&mut self) {
        self.is_past_head = true;
        if self.head.starts_with(BILLING_NOTE) {
            self.role = Role::Ignored;
        }
        self.hash(&self.head.clone());
    }

    fn hash(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.role != Role::Ignored {
            // Media makes no blocks of its own, however large it is.
            let room =
                if self.role == Role::Text { BLOCK_BYTES - self.filled[1] } else { usize::MAX };
            let (now, later) = bytes.split_at(bytes.len().min(room));
            self.hasher.update(now);
            self.filled[0] += now.len();
            self.filled[1] += if self.role == Role::Text { now.len() } else { 0 };
            if self.filled[1] == BLOCK_BYTES {
                self.end_block();
            }
            bytes = later;
        }
    }

    fn end_block(&mut self) {
        let [all, text] = std::mem::take(&mut self.filled);
        if let Member::Prompt(section) = self.member
            && all > 0
        {
            self.digest.text_bytes += text;
            if self.digest.blocks.len() <= MOST_BLOCKS {
                self.digest.blocks.push(Block {
                    section,
                    hash: self.hasher.digest(),
                    bytes: text as u32,
                });
            }
            self.hasher.reset();
        }
    }

    fn end_message(&mut self) {
        self.end_block();
        let (earlier, own) = self.digest.blocks.split_at_mut(self.message_start);
        let leads = earlier.last().is_none_or(|block| block.section <= Section::System);
        if std::mem::take(&mut self.is_system_message) && leads {
            own.iter_mut().for_each(|block| block.section = Section::System);
        }
        self.message_start = self.digest.blocks.len();
    }

    pub fn finish(&mut self) -> Digest {
        let mut digest = std::mem::take(self).digest;
        if digest.blocks.len() > MOST_BLOCKS {
            digest.blocks = Vec::new();
        }
        digest.blocks.sort_by_key(|block| block.section);
        digest
    }
}
