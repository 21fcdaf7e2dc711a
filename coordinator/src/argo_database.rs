//! Logging in to Argo's own database, with the Secrets that its ConfigMap names.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use tiphys_cluster::{Kind, Objects};
use tiphys_lang::configuration::{ArgoDatabase, SecretKey};
use tiphys_store::{ArgoTables, Login};
use tokio::sync::Mutex;

use crate::objects::text;
use crate::trouble::{Result, Trouble};

pub(crate) struct ArgoConnection {
    objects: Arc<dyn Objects>,
    open: Mutex<Option<(ArgoDatabase, ArgoTables)>>,
}

impl ArgoConnection {
    pub fn new(objects: Arc<dyn Objects>) -> Self {
        Self { objects, open: Mutex::default() }
    }

    /// The outer error is an outage, and the inner one says why the database refuses these values. After an
    /// outage the Secrets are read again, since the password may have changed.
    pub async fn with<T, F: Future<Output = tiphys_store::Result<T>>>(
        &self,
        database: &ArgoDatabase,
        work: impl FnOnce(ArgoTables) -> F,
    ) -> Result<Result<T, String>> {
        match work(self.tables(database).await?).await {
            Ok(done) => Ok(Ok(done)),
            Err(tiphys_store::Error::Data(cause)) => Ok(Err(cause)),
            Err(error) => {
                self.open.lock().await.take();
                Err(trouble(database, error))
            }
        }
    }

    async fn tables(&self, database: &ArgoDatabase) -> Result<ArgoTables> {
        let mut open = self.open.lock().await;
        if let Some((_, tables)) = open.as_ref().filter(|(opened, _)| opened == database) {
            return Ok(tables.clone());
        }
        let ArgoDatabase { host, port, name, ssl_mode, user, password, .. } = database;
        let (user, password) = (&self.secret(database, user).await?, &self.secret(database, password).await?);
        let tables = ArgoTables::new(Login { host, port: *port, database: name, user, password, ssl_mode });
        let tables = tables.map_err(|error| trouble(database, error))?;
        *open = Some((database.clone(), tables.clone()));
        Ok(tables)
    }

    async fn secret(&self, database: &ArgoDatabase, SecretKey { name, key }: &SecretKey) -> Result<String> {
        let secret = self.objects.get(Kind::Secret, &database.namespace, name).await;
        let secret = secret.map_err(|error| trouble(database, error))?;
        let bytes = BASE64_STANDARD.decode(text(&secret["data"][key])).ok().filter(|bytes| !bytes.is_empty());
        let value = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
        value.ok_or_else(|| trouble(database, format!("the Secret {name} has no text under the key {key}")))
    }
}

fn trouble(ArgoDatabase { host, port, .. }: &ArgoDatabase, cause: impl std::fmt::Display) -> Trouble {
    Trouble::ArgoDatabase(format!("{host}:{port}: {cause}"))
}
