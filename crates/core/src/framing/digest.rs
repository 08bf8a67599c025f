//! Hashes a prompt in blocks as it passes, so that what it shares with others can be found without its text.
//!
//! Only what the model reads is hashed: the strings, and not the JSON around them. So a client may change its
//! spacing or its escapes, move a cache marker, or wrap a text in a list of parts, and the hashes stay the same.

use smallvec::SmallVec;
use xxhash_rust::xxh3::Xxh3;

use super::key::HashKey;
use super::unescape::Unescaper;

/// About 250 tokens.
const BLOCK_BYTES: usize = 1024;
const MOST_BLOCKS: usize = 16 * 1024;
/// A string's start is held until it is known what the string is.
const HEAD_BYTES: usize = 32;
const LONGEST_SESSION: usize = 512;
/// Claude Code begins its system prompt with this. It differs in each request, and servers drop it.
const BILLING_NOTE: &[u8] = b"x-anthropic-billing-header";

/// Members of a request that give it a cache of its own.
const SALTS: [&str; 3] = ["cache_salt", "extra_key", "lora_path"];
/// Members that a chat template may print, or that may change how it prints the rest.
const TEMPLATE_INPUTS: [&str; 11] = [
    "chat_template",
    "chat_template_kwargs",
    "documents",
    "enable_thinking",
    "reasoning",
    "reasoning_effort",
    "response_format",
    "template",
    "think",
    "thinking",
    "tool_choice",
];

/// In the order in which most templates print them. Some put the system prompt before the tools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Section {
    Tools,
    System,
    /// By its position in the request's list. A plain prompt is the only one.
    Message(u32),
}

/// Whose message a block is part of.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Speaker {
    System,
    /// A user's own message, and not a tool's result.
    User,
    Assistant,
    /// An assistant's message that holds its reasoning.
    Reasoning,
    #[default]
    Other,
}

/// A member of the request, other than the prompt, that can decide what the cache holds of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setting {
    pub name: &'static str,
    pub hash: u64,
}

impl Setting {
    /// Whether nothing that was cached under another value can be reused.
    pub fn is_salt(self) -> bool {
        SALTS.contains(&self.name)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Block {
    pub section: Section,
    pub speaker: Speaker,
    pub hash: u64,
    /// Only text is counted, and not images or other media.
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
    /// `prompt_cache_key`. Some clients have one for each conversation, and others one for many.
    pub cache_key: Option<String>,
    pub settings: Vec<Setting>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Member {
    Prompt(Section),
    Setting(&'static str),
    Session,
    CacheKey,
    Metadata,
    Reference,
    #[default]
    Other,
}

/// What the string that is passing is.
#[derive(Clone, Copy, Default, PartialEq)]
enum Role {
    Name,
    Text,
    Media,
    Session,
    #[default]
    Ignored,
}

#[derive(Default)]
pub struct Digester {
    digest: Digest,
    member: Member,
    /// A bit for each open bracket inside the member, set for an object. The lowest is the innermost.
    brackets: u128,
    depth: usize,
    expects_name: bool,
    /// The name of the innermost member.
    name: SmallVec<[u8; HEAD_BYTES]>,
    role: Role,
    head: SmallVec<[u8; HEAD_BYTES]>,
    is_past_head: bool,
    hasher: Keyed,
    /// The bytes in the block so far, and those of them that are text.
    filled: [usize; 2],
    /// Where the blocks of the current message begin.
    message_start: usize,
    speaker: Speaker,
    /// What the current message has held so far.
    has_reasoning: bool,
    has_tool_result: bool,
    /// The depth of the object that describes an image or a file, and of a tool call's arguments, while inside them.
    media_depth: Option<usize>,
    arguments_depth: Option<usize>,
    unescaper: Unescaper,
}

/// Its hashes depend on the process's secret key.
struct Keyed(Xxh3);

impl Default for Keyed {
    fn default() -> Self {
        Self(Xxh3::with_seed(HashKey::in_use().seed()))
    }
}

impl Digester {
    /// The value of a top-level member follows. `is_prompt` if the dialect says so.
    pub fn begin(&mut self, name: &[u8], is_prompt: bool) {
        self.member = match name {
            b"tools" | b"functions" => Member::Prompt(Section::Tools),
            b"system" | b"instructions" => Member::Prompt(Section::System),
            _ if is_prompt => Member::Prompt(Section::Message(0)),
            b"session_id" => Member::Session,
            b"prompt_cache_key" => Member::CacheKey,
            b"metadata" => Member::Metadata,
            b"previous_response_id" | b"conversation" | b"images" | b"image_data" => {
                Member::Reference
            }
            _ => (SALTS.iter().chain(&TEMPLATE_INPUTS))
                .find(|setting| setting.as_bytes() == name)
                .map_or(Member::Other, |setting| Member::Setting(setting)),
        };
        self.name.clear();
        (self.depth, self.expects_name, self.message_start) = (0, false, self.digest.blocks.len());
    }

    pub fn end(&mut self) {
        if let Member::Setting(name) = self.member {
            // Bounds the list, whatever a request repeats.
            self.digest.settings.retain(|setting| setting.name != name);
            self.digest.settings.push(Setting { name, hash: self.hasher.0.digest() });
            self.hasher.0.reset();
        }
        self.end_message();
        self.member = Member::Other;
    }

    /// Whether the model reads what is passing as JSON, with its names and numbers.
    fn is_in_json(&self) -> bool {
        self.arguments_depth.is_some()
            || matches!(self.member, Member::Prompt(Section::Tools) | Member::Setting(_))
    }

    /// A byte outside any string, or the quote that opens one.
    pub fn step(&mut self, byte: u8) {
        match byte {
            b'"' => self.begin_string(),
            b'{' | b'[' => {
                self.brackets = self.brackets << 1 | u128::from(byte == b'{');
                (self.depth, self.expects_name) = (self.depth + 1, byte == b'{');
                match &self.name[..] {
                    _ if !matches!(self.member, Member::Prompt(_)) => {}
                    _ if self.is_in_json() || self.media_depth.is_some() => {}
                    b"input" | b"arguments" => self.arguments_depth = Some(self.depth),
                    b"image_url" | b"audio_url" | b"video_url" | b"input_audio" | b"source"
                    | b"file" => {
                        self.media_depth = Some(self.depth);
                    }
                    _ => {}
                }
            }
            b'}' | b']' => {
                self.arguments_depth.take_if(|depth| *depth == self.depth);
                self.media_depth.take_if(|depth| *depth == self.depth);
                (self.brackets, self.depth) = (self.brackets >> 1, self.depth.saturating_sub(1));
                self.name.clear();
            }
            _ if byte.is_ascii_alphanumeric() && self.is_in_json() => {
                self.role = Role::Text;
                self.hash(&[byte]);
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
        (self.is_past_head, self.unescaper) = (false, Unescaper::default());
        self.role = match (self.member, &self.name[..]) {
            _ if std::mem::take(&mut self.expects_name) => Role::Name,
            (Member::Prompt(Section::Tools), b"type" | b"ttl") => Role::Ignored,
            (Member::Prompt(_) | Member::Setting(_), _) if self.is_in_json() => Role::Text,
            (Member::Prompt(_), b"url" | b"data") if self.media_depth.is_some() => Role::Media,
            (Member::Prompt(_), b"image_url" | b"file_data" | b"images") => Role::Media,
            (Member::Prompt(_), b"type" | b"ttl" | b"id" | b"status" | b"media_type") => {
                Role::Ignored
            }
            (Member::Prompt(_), b"signature" | b"encrypted_content") => Role::Ignored,
            (Member::Prompt(_), _) => Role::Text,
            (Member::Session | Member::CacheKey, _)
            | (Member::Metadata, b"user_id" | b"session_id") => Role::Session,
            _ => Role::Ignored,
        };
        let refers = self.member == Member::Reference;
        self.digest.has_more |= refers || self.role == Role::Media;
    }

    /// More of the open string, as it was sent.
    pub fn string(&mut self, bytes: &[u8]) {
        if self.role != Role::Ignored {
            let mut unescaper = std::mem::take(&mut self.unescaper);
            unescaper.push(bytes, |text| self.text(text));
            self.unescaper = unescaper;
        }
    }

    fn text(&mut self, mut bytes: &[u8]) {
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
                self.has_tool_result |= &self.name[..] == b"tool_use_id";
                // A tool's schema is mostly names.
                let is_marker = matches!(&self.name[..], b"cache_control" | b"type" | b"ttl");
                if self.is_in_json() && !is_marker {
                    self.role = Role::Text;
                    self.release_head();
                }
            }
            Role::Session if self.member == Member::CacheKey => {
                self.digest.cache_key = self.named_session()
            }
            Role::Session => {
                self.digest.session = self.named_session().or(self.digest.session.take())
            }
            Role::Text | Role::Media if !self.is_past_head => {
                if &self.name[..] == b"role" && self.depth == 2 && !self.is_in_json() {
                    self.digest.is_conversation = true;
                    self.speaker = match &self.head[..] {
                        b"system" | b"developer" => Speaker::System,
                        b"user" => Speaker::User,
                        b"assistant" => Speaker::Assistant,
                        _ => Speaker::Other,
                    };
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
            b"user_id" => {
                let after = text.split_once("session_")?.1.trim_start_matches("id");
                after.trim_start_matches(['"', ':', ' ']).split('"').next()?
            }
            _ => &text,
        };
        (!id.is_empty()).then(|| id.to_owned())
    }

    fn release_head(&mut self) {
        self.is_past_head = true;
        let is_thought =
            matches!(&self.name[..], b"reasoning_content" | b"reasoning" | b"thinking");
        self.has_reasoning |= !self.is_in_json()
            && ((is_thought && !self.head.is_empty()) || self.head.starts_with(b"<think>"));
        if self.head.starts_with(BILLING_NOTE) {
            self.role = Role::Ignored;
        }
        self.hash(&self.head.clone());
    }

    fn hash(&mut self, mut bytes: &[u8]) {
        if matches!(self.member, Member::Setting(_)) {
            return self.hasher.0.update(bytes);
        }
        while !bytes.is_empty() && self.role != Role::Ignored {
            // Media makes no blocks of its own, however large it is.
            let room =
                if self.role == Role::Text { BLOCK_BYTES - self.filled[1] } else { usize::MAX };
            let (now, later) = bytes.split_at(bytes.len().min(room));
            self.hasher.0.update(now);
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
                    speaker: Speaker::Other,
                    hash: self.hasher.0.digest(),
                    bytes: text as u32,
                });
            }
            self.hasher.0.reset();
        }
    }

    fn end_message(&mut self) {
        self.end_block();
        let (earlier, own) = self.digest.blocks.split_at_mut(self.message_start);
        let leads = earlier.last().is_none_or(|block| block.section <= Section::System);
        let speaker = match std::mem::take(&mut self.speaker) {
            Speaker::Assistant if self.has_reasoning => Speaker::Reasoning,
            Speaker::User if self.has_tool_result => Speaker::Other,
            speaker => speaker,
        };
        for block in own {
            block.speaker = speaker;
            if speaker == Speaker::System && leads {
                block.section = Section::System;
            }
        }
        (self.has_reasoning, self.has_tool_result) = (false, false);
        (self.media_depth, self.arguments_depth) = (None, None);
        self.message_start = self.digest.blocks.len();
    }

    pub fn finish(&mut self) -> Digest {
        let mut digest = std::mem::take(self).digest;
        if digest.blocks.len() > MOST_BLOCKS {
            digest.blocks = Vec::new();
        }
        digest.blocks.sort_by_key(|block| block.section);
        digest.settings.sort_by_key(|setting| setting.name);
        digest
    }
}
