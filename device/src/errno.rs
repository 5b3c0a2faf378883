//! Error numbers and their names.

use std::{fmt, io};

/// An error number as a library gave it. Old versions of libibverbs give negative ones.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($(#[$meta:meta])* $name:ident)+) => {
        #[allow(missing_docs, reason = "the names are those of errno(3)")]
        impl Errno {
            $($(#[$meta])* pub const $name: Self = Self(libc::$name);)+

            /// Each known number with its name.
            #[doc(hidden)]
            pub const NAMED: &'static [(&'static str, Self)] =
                &[$($(#[$meta])* (stringify!($name), Self::$name)),+];
        }
    };
}

errnos! {
    EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT
    ENOTBLK EBUSY EEXIST EXDEV ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY ETXTBSY EFBIG
    ENOSPC ESPIPE EROFS EMLINK EPIPE EDOM ERANGE EDEADLK ENAMETOOLONG ENOLCK ENOSYS ENOTEMPTY ELOOP
    ENOMSG EIDRM ENOSTR ENODATA ETIME ENOSR EREMOTE ENOLINK EPROTO EMULTIHOP EBADMSG EOVERFLOW
    EILSEQ EUSERS ENOTSOCK EDESTADDRREQ EMSGSIZE EPROTOTYPE ENOPROTOOPT EPROTONOSUPPORT
    ESOCKTNOSUPPORT EOPNOTSUPP EPFNOSUPPORT EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETDOWN
    ENETUNREACH ENETRESET ECONNABORTED ECONNRESET ENOBUFS EISCONN ENOTCONN ESHUTDOWN ETOOMANYREFS
    ETIMEDOUT ECONNREFUSED EHOSTDOWN EHOSTUNREACH EALREADY EINPROGRESS ESTALE EDQUOT ECANCELED
    EOWNERDEAD ENOTRECOVERABLE ENOTSUP EWOULDBLOCK
    #[cfg(target_os = "linux")] EREMOTEIO
    #[cfg(target_os = "linux")] ECOMM
    #[cfg(target_os = "linux")] EBADFD
    #[cfg(target_os = "linux")] ENONET
    #[cfg(target_os = "linux")] ENOKEY
    #[cfg(target_os = "linux")] ERESTART
    #[cfg(target_os = "linux")] EHWPOISON
}

impl Errno {
    /// The calling thread's `errno`.
    pub fn last() -> Self {
        Self::from(&io::Error::last_os_error())
    }

    /// The same error without its sign.
    pub const fn positive(self) -> Self {
        Self(self.0.saturating_abs())
    }

    /// The name, such as `ENOSYS`, whichever the sign.
    pub fn name(self) -> Option<&'static str> {
        let found = Self::NAMED
            .iter()
            .find(|(_, errno)| *errno == self.positive());
        found.map(|(name, _)| *name)
    }
}

impl From<&io::Error> for Errno {
    fn from(error: &io::Error) -> Self {
        error.raw_os_error().map_or(Self::EIO, Self)
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) if self.0 < 0 => write!(f, "-{name}"),
            Some(name) => f.write_str(name),
            None => write!(f, "{}", self.0),
        }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
