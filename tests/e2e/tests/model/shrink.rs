//! Cuts a failing sequence down.

/// Leaves out ever shorter runs of steps, then the options of single steps, for as long as it still fails.
/// `first_failing` tries candidates, and gives one that fails, up to its failing step.
pub fn shrink(
    mut lines: Vec<String>,
    first_failing: impl Fn(&[Vec<String>]) -> Option<(usize, Vec<String>)>,
) -> Vec<String> {
    let mut run = lines.len().div_ceil(4);
    loop {
        let before = lines.clone();
        // From the end, so that a cut does not shift the steps that are still to be tried.
        let mut end = lines.len();
        while end > 0 {
            let ends = Vec::from_iter((1..=end).rev().step_by(run));
            let without =
                |end: &usize| [&lines[..end.saturating_sub(run)], &lines[*end..]].concat();
            let Some((index, shorter)) = first_failing(&Vec::from_iter(ends.iter().map(without)))
            else {
                break;
            };
            (end, lines) = (ends[index].saturating_sub(run).min(shorter.len()), shorter);
        }
        if run == 1 && lines == before {
            break;
        }
        run = run.div_ceil(2);
    }
    loop {
        let plainer = (0..lines.len()).filter_map(|index| {
            let mut plainer = lines.clone();
            plainer[index] = lines[index].rsplit_once(" --")?.0.to_owned();
            Some(plainer)
        });
        match first_failing(&Vec::from_iter(plainer)) {
            Some((_, plainer)) => lines = plainer,
            None => return lines,
        }
    }
}

#[test]
fn only_the_steps_and_options_that_matter_are_left() {
    let lines = "a; b --x --y; c; d; e --z; f; g; b; h; i; j".split("; ").map(str::to_owned);
    let fails = |lines: &Vec<String>| {
        let cause = lines.iter().position(|line| line.starts_with("b --x"))?;
        let effect = cause + lines[cause..].iter().position(|line| line.starts_with('e'))?;
        Some(lines[..=effect].to_vec())
    };
    let first_failing = |all: &[Vec<String>]| {
        all.iter().enumerate().find_map(|(index, it)| Some((index, fails(it)?)))
    };
    assert_eq!(shrink(lines.collect(), first_failing), ["b --x", "e"]);
}
