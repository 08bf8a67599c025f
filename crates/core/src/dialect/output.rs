//! Finds the output in a delta, a message or a content block of any vendor.
//!
//! New sorts of output keep appearing, and new labels rarely do. So labels are listed, and any
//! other member that holds text is output.

use super::json::{Members, Raw, Text};
use super::vocabulary::{Content, Fact, Facts, Sort, TextSize, Tokens};

/// Deeper than any vendor nests its output.
const DEEPEST: u8 = 6;

enum Meaning {
    /// It describes output, or repeats what the model was given.
    Label,
    /// Text of whatever sort holds it.
    Text,
    Reasoning,
    /// JSON text, which some servers send as the object itself.
    Arguments,
    Call,
    /// Output that no tokenizer could count, if it holds a string.
    Unknown,
}

/// The one list of a delta's members. `within` is the sort of the object that has this one.
fn meaning(name: &str, within: Sort) -> Meaning {
    match name {
        "content" | "text" | "refusal" | "summary" => Meaning::Text,
        "reasoning" | "reasoning_content" | "thinking" => Meaning::Reasoning,
        "arguments" | "partial_json" | "input" => Meaning::Arguments,
        // Anywhere else it names the speaker.
        "name" if within == Sort::Structured => Meaning::Text,
        "role" | "name" | "type" | "id" | "index" | "channel" | "format" | "model" | "status"
        | "object" | "phase" | "annotations" | "metadata" | "obfuscation" => Meaning::Label,
        "tool_calls" | "function_call" | "function" => Meaning::Call,
        _ if ["_id", "_at", "_reason", "_type"].iter().any(|end| name.ends_with(end)) => {
            Meaning::Label
        }
        _ if name.contains("signature") || name.contains("citation") => Meaning::Label,
        _ if is_about_reasoning(name) => Meaning::Reasoning,
        _ => Meaning::Unknown,
    }
}

fn is_about_reasoning(name: &str) -> bool {
    ["reason", "think", "thought", "compaction"].iter().any(|word| name.contains(word))
}

/// The sort of output that a block, a part or an event holds, by its type. `None` if the model did
/// not write it.
pub fn sort_of_type(name: &str) -> Option<Sort> {
    match name {
        "text" | "text_delta" | "output_text" | "refusal" | "message" => Some(Sort::Text),
        _ if is_about_reasoning(name) => Some(Sort::Reasoning),
        _ if name.ends_with("_result") || name.contains("_output") || name == "fallback" => None,
        _ => Some(Sort::Structured),
    }
}

/// Gathers the pieces that one event holds for one sequence into at most one chunk.
pub struct Pieces<'f> {
    facts: &'f mut dyn Facts,
    index: u32,
    content: Content,
    count: u32,
}

impl<'f> Pieces<'f> {
    pub fn new(facts: &'f mut dyn Facts, index: u32) -> Self {
        Self { facts, index, content: Content::Nothing, count: 0 }
    }

    pub fn text(&mut self, sort: Sort, text: Option<Text>) {
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            if self.facts.wants().text {
                self.facts.tell(Fact::Text { index: self.index, text });
            }
            self.add(sort, Some(text));
        }
    }

    /// Output that is not text, such as audio.
    pub fn opaque(&mut self, sort: Sort) {
        self.add(sort, None);
    }

    /// Notes that the event had a place for text, in case it turns out to hold none.
    pub fn expect_text(&mut self) {
        if self.content == Content::Nothing {
            self.content = Content::Blank;
        }
    }

    fn add(&mut self, sort: Sort, text: Option<Text>) {
        let (sort, mut size) = match self.content {
            Content::Shown(earlier, size) => (if earlier > sort { earlier } else { sort }, size),
            _ => (sort, TextSize::default()),
        };
        if let Some(text) = text {
            size.add(text);
        }
        self.content = Content::Shown(sort, size);
        self.count = self.count.saturating_add(1);
    }

    /// Gathers the output among the members of a delta, a message or a block.
    pub fn members(&mut self, members: &Members) {
        self.object(members, Sort::Text, DEEPEST);
    }

    /// Gathers the output in a string, in an object or in a list of them.
    pub fn value(&mut self, value: Raw, sort: Sort) {
        self.descend(value, sort, true, DEEPEST);
    }

    fn object(&mut self, members: &Members, within: Sort, depth: u8) {
        let type_name = members.get("type").word();
        let sort = match type_name.map(sort_of_type) {
            Some(None) => return,
            Some(Some(own)) if within == Sort::Text => own,
            _ => within,
        };
        let (mut has_reasoning, mut arguments) = (false, None);
        for (name, value) in members.each() {
            match meaning(name, sort) {
                Meaning::Label => {}
                Meaning::Text => self.descend(value, sort, true, depth),
                // Some servers send the same reasoning under several names.
                Meaning::Reasoning if has_reasoning => {}
                Meaning::Reasoning => {
                    let before = self.count;
                    self.descend(value, Sort::Reasoning, true, depth);
                    has_reasoning = self.count > before;
                }
                Meaning::Arguments => {
                    let whole = value.is_set().then(|| Text::Plain(value.json().as_bytes()));
                    arguments = value.text().or(whole).or(arguments);
                }
                Meaning::Call => self.descend(value, Sort::Structured, false, depth),
                Meaning::Unknown => {
                    let is_output = match value.text() {
                        // Beside a role, it is more likely something about the speaker.
                        Some(_) => !members.get("role").is_present(),
                        // Output says what it is, where a vendor's own notes just nest.
                        None => depth == DEEPEST || type_name.is_some(),
                    };
                    if is_output {
                        let sort = if sort == Sort::Text { Sort::Structured } else { sort };
                        self.descend(value, sort, false, depth);
                    }
                }
            }
        }
        // The model wrote them after the tool's name, whatever the order of the members.
        self.text(Sort::Structured, arguments);
    }

    fn descend(&mut self, value: Raw, sort: Sort, is_text: bool, depth: u8) {
        match value.first_byte() {
            b'"' if is_text => self.text(sort, value.text()),
            b'"' if value.is_set() => self.opaque(sort),
            _ if depth == 0 => {}
            b'{' => self.object(&value.object().unwrap_or_default(), sort, depth - 1),
            _ => value.elements().for_each(|item| self.descend(item, sort, is_text, depth - 1)),
        }
    }

    pub fn has_output(&self) -> bool {
        self.count > 0
    }

    pub fn emit(self, tokens: Tokens) {
        self.facts.tell(Fact::Output { index: self.index, content: self.content, tokens });
    }
}

/// Whether these members hold any output.
pub fn has_output(members: &Members) -> bool {
    struct Nobody;

    impl Facts for Nobody {
        fn about(&mut self, _: &[u8], _: Fact) {}

        fn missed(&mut self, _: record::Unmeasured) {}
    }

    let mut nobody = Nobody;
    let mut pieces = Pieces::new(&mut nobody, 0);
    pieces.members(members);
    pieces.has_output()
}
