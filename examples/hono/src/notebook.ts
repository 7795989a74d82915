import { DurableObject } from "cloudflare:workers";

export type Note = { id: number; text: string };

/** One team's notes. */
export class Notebook extends DurableObject {
  constructor(ctx: DurableObjectState, env: Cloudflare.Env) {
    super(ctx, env);
    ctx.storage.sql.exec("CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY, text TEXT NOT NULL)");
  }

  addNote(text: string): Note {
    return this.ctx.storage.sql.exec<Note>("INSERT INTO notes (text) VALUES (?) RETURNING *", text).one();
  }

  listNotes(): Note[] {
    return this.ctx.storage.sql.exec<Note>("SELECT * FROM notes ORDER BY id").toArray();
  }
}
