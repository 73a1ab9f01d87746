BEGIN TRANSACTION;
CREATE TABLE schedules (id TEXT PRIMARY KEY, content TEXT NOT NULL, handled REAL NOT NULL, missed REAL);
INSERT INTO "schedules" VALUES('e090b21dfcc9','{"name": "leap-day", "jobs": {"short": {"model": {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 512}, "seq_len": 32, "global_batch": 1, "gpus": 1, "memory": "1073741824.000000B", "host_memory": "17179869184.000000B", "precision": "fp32", "space": {"knobs": {}}, "trials": 1}, "long": {"model": {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 512}, "seq_len": 64, "global_batch": 1, "gpus": 1, "memory": "1073741824.000000B", "host_memory": "17179869184.000000B", "precision": "fp32", "space": {"knobs": {}}, "trials": 1}}, "seconds": 60.0, "until": null, "timezone": "UTC", "cron": "0 3 29 2 *", "webhook": null, "out": null}',1.79823379488586640355e+09,NULL);
CREATE TABLE tasks (
    position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL,
    content TEXT NOT NULL, status TEXT NOT NULL, reason TEXT, schedule TEXT,
    created_at REAL NOT NULL, started_at REAL, ended_at REAL, deadline REAL, is_bad_input INTEGER NOT NULL
);
INSERT INTO "tasks" VALUES(1,'d6fe39fa0852','job','llama','{"model": {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 512}, "seq_len": 32, "global_batch": 1, "gpus": 1, "memory": "1073741824.000000B", "host_memory": "17179869184.000000B", "precision": "fp32", "space": {"knobs": {}}, "trials": 1}','ok','its 1 trials were spent',NULL,1.79823374360130333899e+09,1.79823374389585876461e+09,1.79823379481544899944e+09,NULL,0);
INSERT INTO "tasks" VALUES(2,'1f385ec4b2cb','job','llama','{"model": {"model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 512}, "seq_len": 48, "global_batch": 1, "gpus": 1, "memory": "1073741824.000000B", "host_memory": "17179869184.000000B", "precision": "fp32", "space": {"knobs": {}}, "trials": 1, "time": "0.000001s"}','queued',NULL,NULL,1.79823379493335342403e+09,NULL,NULL,NULL,0);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('tasks',2);
COMMIT;
PRAGMA user_version = 1;
