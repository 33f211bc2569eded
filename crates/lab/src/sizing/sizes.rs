//! Lists and ranges of sizes, as the command takes them.

use std::str::FromStr;

use undivided_core::attention::MAX_LENGTH;

use crate::inputs::unravel;

/// The largest size. The product of two still fits 64 bits.
pub const MAX_SIZE: usize = MAX_LENGTH;
/// The most points of a sweep: at a third of a second each, nine hours.
pub const MAX_POINTS: usize = 100_000;

/// Sizes and ranges with commas between them, such as `1,2,64:256:64,1024:8192:x2`. A range includes its end.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sizes(pub Vec<usize>);

pub fn size(text: &str) -> Result<usize, String> {
    let size = text.trim().parse().ok().filter(|size| (1..=MAX_SIZE).contains(size));
    size.ok_or_else(|| format!("expected a size from 1 to {MAX_SIZE}, got {text:?}"))
}

/// Expands one size or range, to at most `MAX_POINTS + 1` sizes.
fn item(text: &str) -> Result<Vec<usize>, String> {
    let (first, last, step) = match *text.split(':').collect::<Vec<_>>() {
        [only] => return Ok(vec![size(only)?]),
        [first, last, step] => (size(first)?, size(last)?, step.trim()),
        _ => return Err(format!("expected FIRST:LAST:STEP or FIRST:LAST:xFACTOR, got {text:?}")),
    };
    let (factor, step) = match step.strip_prefix(['x', 'X']) {
        Some(factor) => (size(factor)?, 0),
        None => (1, size(step)?),
    };
    if first > last || (factor, step) == (1, 0) {
        return Err(format!("expected a rising range, got {text:?}"));
    }
    let sizes = std::iter::successors(Some(first), |size| Some(size * factor + step).filter(|&next| next <= last));
    Ok(sizes.take(MAX_POINTS + 1).collect())
}

impl FromStr for Sizes {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut sizes = Vec::new();
        for text in text.split(',') {
            // Otherwise 4,096 would be the sizes 4 and 96.
            if text.starts_with('0') && text.len() == 3 && !sizes.is_empty() {
                return Err(format!("{text:?} looks like a part of one number; commas only separate sizes"));
            }
            sizes.extend(item(text)?);
            if sizes.len() > MAX_POINTS {
                return Err(format!("expected at most {MAX_POINTS} sizes, got more; take a larger step"));
            }
        }
        Ok(Self(sizes))
    }
}

/// The Cartesian product of the lists, with the last one varying fastest.
pub fn combinations<const COUNT: usize>(lists: [&[usize]; COUNT]) -> Result<Vec<[usize; COUNT]>, String> {
    let points = lists.iter().fold(1usize, |points, list| points.saturating_mul(list.len()));
    if points > MAX_POINTS {
        let lengths: Vec<_> = lists.iter().filter(|list| list.len() > 1).map(|list| list.len().to_string()).collect();
        return Err(format!("expected at most {MAX_POINTS} points in a sweep, got {}", lengths.join(" × ")));
    }
    let shape = lists.map(<[usize]>::len);
    let point = |index: Vec<usize>| std::array::from_fn(|axis| lists[axis][index[axis]]);
    Ok((0..points).map(|flat| point(unravel(flat, &shape))).collect())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parsed(text: &str) -> Result<Vec<usize>, String> {
        text.parse().map(|Sizes(sizes)| sizes)
    }

    #[test]
    fn ranges_include_their_end() {
        assert_eq!(parsed("7, 64:192:64,100:1000:x3,5:6:4"), Ok(vec![7, 64, 128, 192, 100, 300, 900, 5]));
        assert_eq!(combinations([&[1, 2], &[3], &[4, 5]]), Ok(vec![[1, 3, 4], [1, 3, 5], [2, 3, 4], [2, 3, 5]]));
    }

    #[test]
    fn a_malformed_list_is_named() {
        for (text, wanted) in [
            ("", "got \"\""),
            ("0", "from 1 to"),
            ("-4", "got \"-4\""),
            ("1.5", "got \"1.5\""),
            ("268435457", "from 1 to 268435456"),
            ("4,096", "commas only separate"),
            ("1:8", "FIRST:LAST:STEP"),
            ("1:8:0", "got \"0\""),
            ("1:8:x1", "a rising range"),
            ("8:1:1", "a rising range"),
            ("1:268435456:1", "at most 100000"),
        ] {
            assert!(parsed(text).unwrap_err().contains(wanted), "{text}: {:?}", parsed(text));
        }
        assert!(combinations([[1; 1000].as_slice(); 8]).unwrap_err().contains("1000 × 1000"));
    }

    proptest! {
        #![proptest_config(crate::sizing::seeded(2000))]

        #[test]
        fn any_text_gives_sizes_within_the_limits_or_an_error(text in r"([0-9]{1,10}|268435456|[:,x]|:x|\PC){0,8}") {
            if let Ok(sizes) = parsed(&text) {
                prop_assert!((1..=MAX_POINTS).contains(&sizes.len()));
                prop_assert!(sizes.iter().all(|size| (1..=MAX_SIZE).contains(size)));
            }
        }

        #[test]
        fn a_range_is_its_steps(first in 1..5000usize, length in 0..5000usize, step in 1..700usize) {
            let steps: Vec<_> = (first..=first + length).step_by(step).collect();
            prop_assert_eq!(parsed(&format!("{first}:{}:{step}", first + length)), Ok(steps));
        }
    }
}
