//! Named places at which a test build can be made to die or fail. A release build has none.
use crate::error::Result;

#[cfg(not(feature = "failpoints"))]
#[inline(always)]
pub fn reach(_name: &str) -> Result {
    Ok(())
}

/// A file `failpoint.<name>` in the data directory arms one, once. It holds `crash`, `exit` or an SQLSTATE.
#[cfg(feature = "failpoints")]
pub fn reach(name: &str) -> Result {
    use crate::error::{Error, Kind};
    use crate::pg::process;
    let path = format!("failpoint.{name}");
    let Ok(action) = std::fs::read_to_string(&path) else { return Ok(()) };
    let _ = std::fs::remove_file(&path);
    match action.as_str() {
        "crash" => process::crash(),
        "exit" => process::exit_for_restart(),
        code => return Err(Error::coded(Kind::Local, code, format!("failpoint {name}"))),
    }
    Ok(())
}
