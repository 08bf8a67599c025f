//! Decodes the escapes of a JSON string that arrives in pieces. A prompt is hashed as it passes, so it is never
//! whole in memory, as a JSON library would need it.

#[derive(Default)]
pub struct Unescaper {
    state: State,
    /// The first half of a character that takes two `\u` escapes.
    high_surrogate: Option<u16>,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Plain,
    AfterBackslash,
    Hexadecimal {
        digits: u8,
        value: u16,
    },
}

impl Unescaper {
    /// Passes the decoded text to `emit`. An escape that is not valid gives some bytes, and never an error.
    pub fn push(&mut self, mut bytes: &[u8], mut emit: impl FnMut(&[u8])) {
        while let [byte, rest @ ..] = bytes {
            match self.state {
                State::Plain => {
                    let Some(backslash) = memchr::memchr(b'\\', bytes) else { return emit(bytes) };
                    emit(&bytes[..backslash]);
                    (self.state, bytes) = (State::AfterBackslash, &bytes[backslash + 1..]);
                    continue;
                }
                State::AfterBackslash if *byte == b'u' => {
                    self.state = State::Hexadecimal { digits: 0, value: 0 }
                }
                State::AfterBackslash => {
                    self.state = State::Plain;
                    emit(&[match byte {
                        b'n' => b'\n',
                        b't' => b'\t',
                        b'r' => b'\r',
                        b'b' => 8,
                        b'f' => 12,
                        itself => *itself,
                    }]);
                }
                State::Hexadecimal { digits, value } => {
                    let value = value << 4 | char::from(*byte).to_digit(16).unwrap_or(0) as u16;
                    self.state = State::Hexadecimal { digits: digits + 1, value };
                    if digits == 3 {
                        self.state = State::Plain;
                        self.end_code_unit(value, &mut emit);
                    }
                }
            }
            bytes = rest;
        }
    }

    fn end_code_unit(&mut self, unit: u16, emit: &mut impl FnMut(&[u8])) {
        if (0xD800..0xDC00).contains(&unit) {
            self.high_surrogate = Some(unit);
            return;
        }
        for character in char::decode_utf16(self.high_surrogate.take().into_iter().chain([unit])) {
            emit(
                character
                    .unwrap_or(char::REPLACEMENT_CHARACTER)
                    .encode_utf8(&mut [0; 4])
                    .as_bytes(),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_agrees_with_a_json_library_wherever_the_string_is_cut() {
        let sent = r#"jos\u00e9 \ud83d\ude00 \u4E2D é\n\t\r\b\f\"\\\/u"#;
        let expected: String = serde_json::from_str(&format!("\"{sent}\"")).unwrap();
        for size in 1..=sent.len() {
            let (mut unescaper, mut found) = (Unescaper::default(), Vec::<u8>::new());
            for piece in sent.as_bytes().chunks(size) {
                unescaper.push(piece, |text| found.extend(text));
            }
            assert_eq!(found, expected.as_bytes());
        }
    }
}
