//! OpenSM's files, in place of the host's own.

use std::{fs, io, path::Path};

use ribs_wire::Guid;

/// Paths are relative to the folder that OpenSM runs in, which is beside the files.
const OPTIONS: &str = "force_log_flush TRUE\nlog_file stdout\npartition_config_file ../partitions";

/// What OpenSM is told.
#[derive(Clone, Copy, Debug)]
pub struct Settings<'a> {
    /// Lines of `opensm.conf`.
    pub options: &'a str,
    /// The text of `partitions.conf`.
    pub partitions: &'a str,
    /// The LIDs that it remembers for ports.
    pub lids: &'a [(Guid, u16)],
}

/// OpenSM's own.
impl Default for Settings<'_> {
    fn default() -> Self {
        Self { options: "", partitions: "Default=0x7fff,ipoib:ALL=full;", lids: &[] }
    }
}

impl Settings<'_> {
    pub(crate) fn write(&self, folder: &Path) -> io::Result<()> {
        let entry = |(Guid(guid), lid): &(Guid, u16)| format!("{guid:#018x} {lid:#x} {lid:#x}\n\n");
        let files = [
            ("opensm.conf", format!("{OPTIONS}\n{}\n", self.options)),
            ("partitions", format!("{}\n", self.partitions)),
            ("guid2lid", self.lids.iter().map(entry).collect()),
        ];
        // A sweep may read a file at any moment.
        let draft = folder.join("draft");
        files.iter().try_for_each(|(name, text)| {
            fs::write(&draft, text)?;
            fs::rename(&draft, folder.join(name))
        })
    }
}
