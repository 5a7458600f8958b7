//! Identifiers, and their text forms.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};

use crate::Refusal;
use crate::admission::clipped;

const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const NUMBER_MASK: u64 = (1 << 40) - 1;
const NONCE_BITS: u32 = 20;
const MIX: u64 = 0x9e_3779_b97f;
const UNMIX: u64 = inverse(MIX);

/// Names a run: twelve letters and digits. Ids sort in the order of submission.
///
/// The first eight characters are the run's serial number, scrambled. So short prefixes differ
/// between neighbouring runs, and a prefix leads to its run with no index. The last four are
/// random, and keep runs apart when a restored store hands out a number again.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RunId(u64);

/// A job's place in its run. Within one list of steps, keys sort in the order of batches and steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobKey {
    /// The batch of its stage, from 0. Clean-up steps count as one batch past the last, or as 0 in a run that has
    /// stages, a rescue, a rollback or a budget, or that resumes another.
    pub batch: u32,
    /// The step, from 0, counting through `steps`, `rescue` and `rollback` of each stage, then `on_failure` and `always`.
    pub step: u32,
    /// The index of the job's host among the run's hosts, or among the step's own. It is 0 if any host will do.
    pub lane: u32,
    /// The loop item, from 0.
    pub item: u32,
}

/// Names one try of a job. Its text is safe as a file name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId {
    /// The run.
    pub run: RunId,
    /// The job within the run.
    pub job: JobKey,
    /// Which try this is, from 1.
    pub number: u32,
}

/// One registration of a controller. A controller that registers again gets a new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ControllerId(pub u64);

/// One granted attach of a host. Later attaches have higher epochs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Epoch(pub u64);

/// One leadership. Later leaders have higher terms.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub u64);

/// One agent stream at one controller.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

#[doc(hidden)]
impl RunId {
    /// The length of a prefix that always fixes the serial number.
    const NUMBER_CHARS: usize = 8;

    pub fn new(number: u64, nonce: u32) -> RunId {
        RunId((number & NUMBER_MASK) << NONCE_BITS | u64::from(nonce) & ((1 << NONCE_BITS) - 1))
    }

    pub fn number(self) -> u64 {
        self.0 >> NONCE_BITS
    }

    /// The serial numbers within `among` whose ids can start with `prefix`, newest first.
    pub fn numbers_with_prefix(prefix: &str, among: std::ops::Range<u64>) -> impl Iterator<Item = u64> {
        let head = &prefix.as_bytes()[..prefix.len().min(Self::NUMBER_CHARS)];
        let shift = 5 * (Self::NUMBER_CHARS - head.len());
        let wanted = decode(head).filter(|_| !head.is_empty());
        let among = match wanted {
            None => 0..0,
            Some(bits) if shift == 0 => unscramble(bits)..unscramble(bits) + 1,
            Some(_) => among,
        };
        among.rev().filter(move |number| Some(scramble(*number) >> shift) == wanted)
    }
}

impl AttemptId {
    /// The span of ids that holds every attempt of a run.
    #[doc(hidden)]
    pub fn all_of(run: RunId) -> std::ops::Range<AttemptId> {
        AttemptId { run, ..Default::default() }..AttemptId { run: RunId(run.0 + 1), ..Default::default() }
    }
}

fn scramble(number: u64) -> u64 {
    let mixed = number.wrapping_mul(MIX) & NUMBER_MASK;
    mixed ^ mixed >> 20
}

fn unscramble(bits: u64) -> u64 {
    (bits ^ bits >> 20).wrapping_mul(UNMIX) & NUMBER_MASK
}

/// The inverse of an odd number modulo 2^64, by Newton's method.
const fn inverse(odd: u64) -> u64 {
    let (mut guess, mut round) = (odd, 0);
    while round < 5 {
        guess = guess.wrapping_mul(2u64.wrapping_sub(odd.wrapping_mul(guess)));
        round += 1;
    }
    guess
}

fn decode(text: &[u8]) -> Option<u64> {
    text.iter()
        .try_fold(0, |bits, c| Some(bits << 5 | ALPHABET.iter().position(|a| *a == c.to_ascii_lowercase())? as u64))
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bits = scramble(self.number()) << NONCE_BITS | self.0 & ((1 << NONCE_BITS) - 1);
        let text: String = (0..12).rev().map(|place| ALPHABET[(bits >> (5 * place) & 31) as usize] as char).collect();
        f.pad(&text)
    }
}

impl From<RunId> for String {
    fn from(run: RunId) -> String {
        run.to_string()
    }
}

impl fmt::Debug for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for RunId {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<RunId, Refusal> {
        let bits = decode(text.as_bytes()).filter(|_| text.len() == 12);
        let bits =
            bits.ok_or_else(|| Refusal::invalid(format!("{:?} is not a run id of 12 characters", clipped(text, 40))))?;
        Ok(RunId::new(unscramble(bits >> NONCE_BITS), bits as u32))
    }
}

impl Serialize for RunId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}.{}", self.batch, self.step, self.lane, self.item)
    }
}

impl FromStr for JobKey {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<JobKey, Refusal> {
        match text.splitn(4, '.').map(str::parse).collect::<Result<Vec<u32>, _>>().as_deref() {
            Ok(&[batch, step, lane, item]) => Ok(JobKey { batch, step, lane, item }),
            _ => Err(Refusal::invalid("a job key is four numbers joined by dots")),
        }
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}-{}", self.run, self.job, self.number)
    }
}

impl FromStr for AttemptId {
    type Err = Refusal;

    fn from_str(text: &str) -> Result<AttemptId, Refusal> {
        let wrong = || Refusal::invalid("an attempt id is a run id, a job key and a number, joined by dashes");
        let (run, rest) = text.split_once('-').ok_or_else(wrong)?;
        let (job, number) = rest.split_once('-').ok_or_else(wrong)?;
        Ok(AttemptId { run: run.parse()?, job: job.parse()?, number: number.parse().map_err(|_| wrong())? })
    }
}

impl fmt::Display for ControllerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_survive_their_text_in_either_case() {
        for number in [0, 1, 2, 77_777, NUMBER_MASK] {
            let run = RunId::new(number, 0xfedcb);
            assert_eq!(run.to_string().to_uppercase().parse::<RunId>().unwrap(), run);
            let attempt = AttemptId { run, job: JobKey { batch: 1, step: 2, lane: 3, item: 4 }, number: 5 };
            assert_eq!(attempt.to_string().parse::<AttemptId>().unwrap(), attempt);
        }
    }

    #[test]
    fn a_prefix_leads_to_its_run() {
        let text = RunId::new(4321, 9).to_string();
        for length in [5, 8, 11] {
            assert_eq!(RunId::numbers_with_prefix(&text[..length], 1..10_000).collect::<Vec<_>>(), [4321]);
        }
        assert!(RunId::numbers_with_prefix(&text[..1], 1..10_000).count() > 1);
        assert_eq!(RunId::numbers_with_prefix("é!", 1..10_000).count(), 0);
    }
}
