//! An input as a series of steps. A marker divides them, so that a mutation that changes the length
//! of one leaves the others whole.

const MARKER: &[u8] = b"\xa5~\xc3\x96";

/// What is left of a step. Numbers past its end are zero.
pub struct Step<'a>(pub &'a [u8]);

impl Step<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }
}

pub fn steps(input: &[u8]) -> impl Iterator<Item = Step<'_>> {
    let mut start = 0;
    memchr::memmem::find_iter(input, MARKER).chain([input.len()]).map(move |end| {
        let step = Step(&input[start..end]);
        start = end + MARKER.len();
        step
    })
}

pub fn script(steps: &[Vec<u8>]) -> Vec<u8> {
    steps.join(MARKER)
}
