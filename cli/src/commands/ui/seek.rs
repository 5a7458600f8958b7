//! Finds the end of a log or a stream that can only be read forwards, in a logarithmic number of reads.

/// The end, which is `known` or later. `probe(n)` gives a place past `n` that exists, or `None` if the end is not past it.
pub async fn end<E, F>(mut known: u64, mut probe: impl FnMut(u64) -> F) -> Result<u64, E>
where
    F: Future<Output = Result<Option<u64>, E>>,
{
    let mut stride = 0u64;
    while let Some(found) = probe(known.saturating_add(stride)).await? {
        known = found;
        stride = stride.saturating_mul(8).saturating_add(1);
    }
    let mut bound = known.saturating_add(stride);
    while known < bound {
        let middle = known.midpoint(bound);
        match probe(middle).await? {
            Some(found) => known = found,
            None => bound = middle,
        }
    }
    Ok(known)
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::ready;

    #[test]
    fn the_end_is_found_in_few_reads_even_past_the_jump_that_a_restore_makes() {
        for (first, last) in [(1, 0), (1, 1), (1, 2), (1, 1_000_003), (900, 901), (1 << 40, (1 << 40) + 77)] {
            let mut reads = 0;
            let probe = |after: u64| {
                reads += 1;
                ready(Ok::<_, ()>((after < last).then_some(first.max(after + 1))))
            };
            assert_eq!(super::end(0, probe).now_or_never(), Some(Ok(last)));
            assert!(reads <= 32, "{reads} reads to find {last}");
        }
    }
}
