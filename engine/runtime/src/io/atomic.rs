//! Writing a file so that it appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::unavailable;
use crate::base::Result;

/// How the name of a file ends until it is complete.
pub(super) const INCOMPLETE: &str = ".incomplete";

/// Lets `fill` write a new file, whose name starts with `prefix`, and then moves it to `path`.
/// It gets the permissions of the file that it replaces, or else those of any new file.
pub(super) fn write(
    path: &Path,
    prefix: &str,
    fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
) -> Result<()> {
    let temporary = tempfile::Builder::new()
        .prefix(prefix)
        .suffix(INCOMPLETE)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(path.parent().unwrap_or(path))
        .map_err(unavailable)?;
    if let Ok(replaced) = fs::metadata(path) {
        temporary.as_file().set_permissions(replaced.permissions()).map_err(unavailable)?;
    }
    let mut writer = BufWriter::with_capacity(1 << 16, temporary.as_file());
    fill(&mut writer)?;
    writer.flush().and_then(|()| temporary.as_file().sync_all()).map_err(unavailable)?;
    drop(writer);
    temporary.persist(path).map(drop).map_err(|failure| unavailable(failure.error))
}
