//! The bytes of messages, made so that no fault can pass for success.

use anyhow::Result;
use uhca::Mr;

/// Odd messages start this far into the pattern, and even ones at its start.
pub const SHIFT: usize = 64;

const WORD: usize = size_of::<u64>();
const EACH_BYTE: u64 = u64::from_ne_bytes([1; WORD]);
const CHUNK: usize = 64 << 10;

/// Endless bytes that depend on their position and on the size of the messages.
///
/// None is zero, and none equals the one [`SHIFT`] further on. So each byte of a message differs
/// from cleared memory and from the message before it.
#[derive(Clone, Copy)]
pub struct Pattern {
    message_bytes: usize,
}

impl Pattern {
    pub fn of(bytes: u32) -> Self {
        Self {
            message_bytes: bytes as usize,
        }
    }

    fn word(self, index: usize) -> [u8; WORD] {
        let seed = (self.message_bytes as u64) << 32 | index as u64;
        let noise = fastrand::Rng::with_seed(seed).u64(..);
        let tag = 1 + (index * WORD / SHIFT % 2) as u64;
        (noise & !(3 * EACH_BYTE) | (tag * EACH_BYTE)).to_le_bytes()
    }

    fn bytes(self, start: usize, len: usize) -> Vec<u8> {
        let words = start / WORD..(start + len).div_ceil(WORD);
        let words: Vec<_> = words.map(|index| self.word(index)).collect();
        words.as_flattened()[start % WORD..][..len].to_vec()
    }

    /// Where in the pattern the message of this number starts.
    pub fn start_of(message: u64) -> usize {
        message as usize % 2 * SHIFT
    }

    pub fn message(self, message: u64) -> Vec<u8> {
        self.bytes(Self::start_of(message), self.message_bytes)
    }

    pub fn last_byte_of(self, message: u64) -> u8 {
        self.bytes(Self::start_of(message) + self.message_bytes - 1, 1)[0]
    }

    /// Writes enough of the pattern for every message at the start of `memory`.
    pub fn fill(self, memory: &Mr) -> Result<()> {
        for (at, len) in chunks(self.message_bytes + SHIFT) {
            memory.write(at, &self.bytes(at, len))?;
        }
        Ok(())
    }

    /// Clears the place where messages will land, and the bytes just past it.
    pub fn clear(self, memory: &Mr, offset: usize) -> Result<()> {
        for (at, len) in chunks(self.message_bytes + SHIFT) {
            memory.write(offset + at, &vec![0; len])?;
        }
        Ok(())
    }

    /// Describes the first wrong byte, unless the message of this number lies at `offset` with
    /// zeros after it.
    pub fn find_mismatch(self, message: u64, memory: &Mr, offset: usize) -> Result<Option<String>> {
        for (at, len) in chunks(self.message_bytes + SHIFT) {
            let mut expected = self.bytes(Self::start_of(message) + at, len);
            expected[self.message_bytes.saturating_sub(at).min(len)..].fill(0);
            let mut found = vec![0; len];
            memory.read(offset + at, &mut found)?;
            if found != expected
                && let Some(wrong) = (0..len).find(|&byte| found[byte] != expected[byte])
            {
                return Ok(Some(format!(
                    "byte {} of the last message is {:#04x}, and should be {:#04x}",
                    at + wrong,
                    found[wrong],
                    expected[wrong]
                )));
            }
        }
        Ok(None)
    }
}

/// The start and length of each piece of `bytes`.
fn chunks(bytes: usize) -> impl Iterator<Item = (usize, usize)> {
    let starts = (0..bytes).step_by(CHUNK);
    starts.map(move |at| (at, CHUNK.min(bytes - at)))
}

#[cfg(test)]
mod tests {
    use uhca::{Access, model::Fabric};

    use super::*;

    #[test]
    fn each_byte_differs_from_zero_and_from_the_message_before() {
        let pattern = Pattern { message_bytes: 999 };
        let (even, odd) = (pattern.message(0), pattern.message(1));
        assert!((even.iter().zip(&odd)).all(|(&even, &odd)| even != odd && even != 0 && odd != 0));
        assert_eq!(pattern.last_byte_of(1), odd[998]);
    }

    #[test]
    fn only_the_right_bytes_pass() -> Result<()> {
        let pd = Fabric::stepped().open("sinai")?.create_pd()?;
        let memory = pd.region(2 * CHUNK, Access::empty())?;
        let message_bytes = CHUNK + 5;
        let pattern = Pattern { message_bytes };
        let passes = |arrived: &[u8]| {
            pattern.clear(&memory, 40).unwrap();
            memory.write(40, arrived).unwrap();
            pattern.find_mismatch(7, &memory, 40).unwrap().is_none()
        };
        let right = pattern.message(7);
        let changed = |change: fn(&mut Vec<u8>)| {
            let mut message = right.clone();
            change(&mut message);
            message
        };
        let of_another_size = Pattern { message_bytes: 8 }.bytes(SHIFT, message_bytes);

        assert!(passes(&right));
        assert!(!passes(&[]));
        assert!(!passes(&pattern.message(6)));
        assert!(!passes(&of_another_size));
        assert!(!passes(&right[..message_bytes - 1]));
        assert!(!passes(&changed(|message| message.push(1))));
        assert!(!passes(&changed(|message| message[CHUNK] ^= 0x80)));
        assert!(!passes(&changed(
            |message| message[..4096].rotate_left(2048)
        )));
        Ok(())
    }
}
