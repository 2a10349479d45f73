//! The two output streams.

use std::{
    fmt::Display,
    io::{self, Write},
};

use serde_json::{Value, json};

use crate::{
    failure::{Exit, Failure, Result},
    text,
};

pub struct Console<'a> {
    out: &'a mut dyn Write,
    err: &'a mut dyn Write,
    pub json: bool,
    /// Why nothing more is written to `out`.
    broken: Option<io::Error>,
    is_incomplete: bool,
}

impl<'a> Console<'a> {
    pub fn new(out: &'a mut dyn Write, err: &'a mut dyn Write) -> Self {
        Self { out, err, json: false, broken: None, is_incomplete: false }
    }

    pub fn line(&mut self, line: impl Display) {
        if self.broken.is_none() {
            let written = self.out.write_all(format!("{line}\n").as_bytes());
            self.broken = written.and_then(|()| self.out.flush()).err();
        }
    }

    /// Prints whichever form was asked for.
    pub fn report(&mut self, value: &Value, text: impl Display) {
        if self.json {
            self.line(text::json(value));
        } else {
            self.line(text.to_string().trim_end());
        }
    }

    /// On standard error, of whose failure there is nobody to tell.
    pub fn complain(&mut self, line: impl Display) {
        _ = self.err.write_all(format!("{line}\n").as_bytes());
    }

    /// Tells of a failure that the command goes on after. It will not end in success.
    pub fn pass_over(&mut self, message: impl Display) {
        self.is_incomplete = true;
        self.complain(format_args!("error: {message}"));
    }

    pub fn finish(mut self, outcome: Result<Exit>) -> Exit {
        let exit = outcome.unwrap_or_else(|Failure { exit, message, .. }| {
            self.complain(format_args!("error: {message}"));
            if self.json {
                self.report(&json!({ "error": message, "exit_code": exit as u8 }), "");
            }
            exit
        });
        // A reader that has gone, as `head` does, has all that it wanted.
        if let Some(error) = self.broken.take_if(|it| it.kind() != io::ErrorKind::BrokenPipe) {
            self.pass_over(format_args!("cannot write the output: {error}"));
        }
        if exit == Exit::Success { Exit::failed_if(self.is_incomplete) } else { exit }
    }
}
