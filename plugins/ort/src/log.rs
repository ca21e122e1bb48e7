//! `OrtLogger`.

use std::ffi::c_void;
use std::sync::OnceLock;

use opweave_plugin::Level;

use crate::status::Text;
use crate::table::Out;

/// Takes a library's messages, which may come outside any call.
pub type Log = fn(Level, &str);

pub(crate) static LOG: OnceLock<Log> = OnceLock::new();

const INFO: i32 = 1;
const WARNING: i32 = 2;

type Any = *const c_void;
type Logger = &'static OnceLock<Log>;

entries! {
    fn KernelInfo_GetLogger(_info: Any, out: Out<Logger>) {
        out.write(&LOG);
    }

    fn KernelContext_GetLogger(_context: Any, out: Out<Logger>) {
        out.write(&LOG);
    }

    fn Logger_GetLoggingSeverityLevel(_logger: Any, out: Out<i32>) {
        out.write(INFO);
    }

    fn Logger_LogMessage(_logger: Any, severity: i32, message: Text, _file: Any, _line: i32, _in: Any) {
        let level = match severity {
            ..INFO => Level::Debug,
            INFO => Level::Info,
            WARNING => Level::Warn,
            _ => Level::Error,
        };
        LOG.get().inspect(|log| log(level, &message.to_string()));
    }

    plain:
}
