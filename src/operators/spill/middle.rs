//! Finds the values around a percentile on the host, for one group that the device cannot sort.

use datafusion::common::Result;

use super::Part;
use crate::column::{EntryLayout, HostEntries};

/// Each pass over the values settles so many bits of those that are sought.
const DIGIT_BITS: u32 = 16;

/// The first entry of `part`, and their number, if they all have one key. Only keys hold text.
fn only_key(part: &Part) -> Result<Option<(HostEntries, u64)>> {
    let (layout, key_words) = (&part.shape.layout, part.shape.group.key_words);
    let (mut first, mut count) = (HostEntries::default(), 0);
    for block in part.on_host() {
        let block = block?;
        let mut texts = &block.text[..];
        for entry in block.words.chunks(layout.words) {
            let bytes = |word: &usize| EntryLayout::text_bytes(entry, *word);
            let text = texts.split_off(..layout.text_words.iter().map(bytes).sum());
            let text = text.unwrap_or_default();
            if count == 0 {
                (first.words, first.text) = (entry.to_vec(), text.to_vec());
            }
            let is_address = |word| {
                let mut views = layout.text_words.iter();
                views.any(|view| view + 1 == word && bytes(view) > 0)
            };
            let differs = |word| entry[word] != first.words[word] && !is_address(word);
            if (0..key_words).any(differs) || text != first.text {
                return Ok(None);
            }
            count += 1;
        }
    }
    Ok(Some((first, count)))
}

/// The values at `ranks` in ascending order. A value has one or two words, the highest first.
fn values_at(part: &Part, mut ranks: Vec<u64>) -> Result<Vec<u128>> {
    let (words, key_words) = (part.shape.layout.words, part.shape.group.key_words);
    let mut prefixes = vec![0_u128; ranks.len()];
    for shift in (0..64 * (words - key_words) as u32)
        .step_by(DIGIT_BITS as usize)
        .rev()
    {
        let mut sought = prefixes.clone();
        sought.sort_unstable();
        sought.dedup();
        let mut counts = vec![vec![0_u64; 1 << DIGIT_BITS]; sought.len()];
        for block in part.on_host() {
            for entry in block?.words.chunks(words) {
                let append = |value: u128, word: &u64| value << 64 | u128::from(*word);
                let head = entry[key_words..].iter().fold(0, append) >> shift;
                if let Ok(index) = sought.binary_search(&(head >> DIGIT_BITS)) {
                    counts[index][head as usize % (1 << DIGIT_BITS)] += 1;
                }
            }
        }
        for (prefix, rank) in prefixes.iter_mut().zip(&mut ranks) {
            let counts = &counts[sought.partition_point(|other| other < prefix)];
            let mut digit = 0;
            while *rank >= counts[digit] {
                *rank -= counts[digit];
                digit += 1;
            }
            *prefix = *prefix << DIGIT_BITS | digit as u128;
        }
    }
    Ok(prefixes)
}

/// If `part` is one group whose percentiles are wanted: a part with just the values below and above
/// each of them.
pub(super) fn middles(part: &Part) -> Result<Option<Part>> {
    let Some(shares) = part.shape.shares.as_ref().filter(|_| part.group_rows == 0) else {
        return Ok(None);
    };
    let Some((first, count)) = only_key(part)? else {
        return Ok(None);
    };
    let indices = shares.iter().map(|share| share * (count - 1) as f64);
    let ranks = indices.flat_map(|index| [index.floor() as u64, index.ceil() as u64]);
    let (key, value) = first.words.split_at(part.shape.group.key_words);
    let mut entries = HostEntries::default();
    for found in values_at(part, ranks.collect())? {
        entries.words.extend(key);
        entries.words.extend(
            (0..value.len())
                .rev()
                .map(|word| (found >> (64 * word)) as u64),
        );
        entries.text.extend(&first.text);
    }
    Ok(Some(part.standing_for(entries, count)))
}
