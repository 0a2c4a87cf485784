//! Certificates for `localhost`, from a throwaway authority.

use crate::Lab;
use crate::process::shell;

/// Writes `NAME-ca.pem`, `NAME.pem` and `NAME.key` into the lab's folder.
pub fn issue(lab: &Lab, name: &str) {
    let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    shell(&format!(
        "cd '{}'
         {new} -subj /CN={name}-ca -keyout {name}-ca.key -out {name}-ca.pem
         {new} -subj /CN={name} -keyout {name}.key -out {name}.pem -CA {name}-ca.pem -CAkey {name}-ca.key \
           -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
        lab.path("").display()
    ));
}
