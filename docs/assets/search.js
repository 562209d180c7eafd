// The manual's search, which takes a query literally.
//
// The theme's own search reads `:`, `~`, `+`, `-` and `^` as operators and drops other punctuation,
// so it cannot find a formula. It also runs in a web worker, which a page opened from the disk may
// not start. This file stands in for that worker; the index, the box and the list are the theme's.
(() => {
  "use strict";

  const [SETUP, READY, QUERY, RESULT] = [0, 1, 2, 3]; // the theme's types of message
  const [BEFORE, AFTER] = [60, 160]; // characters shown around a match
  const MOST_CHARACTERS = 200; // of a query
  const WORD_START = "(?<![a-z\\d])";
  const ENDING = /(?<=[a-z]{4})(ions?|ing|ed|es?|s)$/i;

  function plain(html) {
    const template = document.createElement("template");
    template.innerHTML = html.replace(/<\/(p|li|pre)>/g, " ");
    return template.content.textContent.replace(/\s+/g, " ").trim();
  }

  function escaped(text) {
    return text.replace(/[&<>]/g, (sign) => `&#${sign.charCodeAt(0)};`);
  }

  // Match text from the start of a word, whatever its case, spacing and kind of quotation mark.
  function pattern(text) {
    // Plain words may have other endings: "cross validation" finds "Cross-validate".
    if (/^[a-z]+([\s-]+[a-z]+)*$/i.test(text)) {
      const stems = text.split(/[\s-]+/).map((word) => word.replace(ENDING, "[a-z]*"));
      return new RegExp(WORD_START + stems.join("[ _-]"), "gi");
    }
    const tokens = text.match(/[\p{L}\p{N}_]+|\S/gu).map((token) =>
      /["'“”‘’]/.test(token) ? `["'’]` : token.replace(/[\\^$.*+?()[\]{}|]/, "\\$&"),
    );
    const start = /^[a-z\d]/i.test(text) ? WORD_START : "";
    return new RegExp(start + tokens.join(" ?"), "gi");
  }

  function marked(text, patterns) {
    const any = new RegExp(`(${patterns.map((each) => each.source).join("|")})`, "i");
    const parts = text.split(any).map(escaped);
    return parts.map((part, place) => (place % 2 ? `<mark>${part}</mark>` : part)).join("");
  }

  function excerpt(text, patterns) {
    const place = patterns.map((each) => text.search(each)).find((place) => place >= 0) ?? 0;
    const start = place > BEFORE ? text.lastIndexOf(" ", place - BEFORE) + 1 : 0;
    const end = text.indexOf(" ", place + AFTER);
    return (start ? "… " : "") + (end < 0 ? text.slice(start) : `${text.slice(start, end)} …`);
  }

  // A heading counts for more than any number of mentions, the more so the more of it is matched.
  function weight({ location, title, text }, wanted) {
    const inTitle = title.match(wanted)?.[0].length ?? 0;
    const mentions = text.match(wanted)?.length ?? 0;
    const found = (inTitle && 1 + inTitle / title.length) + mentions / (mentions + 2);
    // The reference repeats each shared option under every model, so the manual goes before it.
    return location.startsWith("reference/") ? found * (inTitle ? 0.6 : 0.3) : found;
  }

  // Rank first the sections that have the whole query, then those with all of its words.
  function search(sections, query) {
    const typed = query.slice(0, MOST_CHARACTERS).trim().replace(/^"([^"]*[^"\s])"$/, "$1").trim();
    if (!typed) return [];
    const phrase = pattern(typed);
    let names = [...new Set(typed.match(/[\p{L}\p{N}_]{2,}/gu))];
    // One word alone, such as the "by" of "--by", is only a last resort.
    if (names.length === 1 && sections.some((section) => weight(section, phrase))) names = [];
    const words = names.map(pattern);
    const scored = sections.map((section) => {
      const whole = weight(section, phrase);
      const each = words.map((word) => weight(section, word));
      const share = whole ? 1 : each.filter(Boolean).length / (each.length || 1);
      const mean = each.reduce((sum, value) => sum + value, 0) / (each.length || 1);
      return { section, whole, each, share, score: whole ? 10 + whole : mean };
    });
    // If no section has every word, settle for those with the most.
    const most = Math.max(...scored.map(({ share }) => share));
    return scored
      .filter(({ share }) => share && share === most)
      .sort((a, b) => b.score - a.score)
      .map(({ section, whole, each, score }) => {
        const shown = whole ? [phrase] : words;
        return {
          location: section.location,
          title: marked(section.title, shown),
          text: `<p>${marked(excerpt(section.text, shown), shown)}</p>`,
          terms: whole ? {} : Object.fromEntries(names.map((name, at) => [name, each[at] > 0])),
          score: 1 + score, // the theme folds away what scores under 1
        };
      });
  }

  // The theme wants a list for each page, which has an item for the page itself.
  function byPage(sections, found) {
    const pages = new Map();
    for (const item of found) {
      const [page] = item.location.split("#");
      if (!pages.has(page)) pages.set(page, []);
      pages.get(page).push(item);
    }
    return [...pages].map(([page, items]) => {
      for (const item of items.slice(3)) item.score = 0;
      if (items.some(({ location }) => location === page)) return items;
      const title = escaped(sections.find(({ location }) => location === page).title);
      return [...items, { location: page, title, text: "", terms: {}, score: 0 }];
    });
  }

  window.Worker = class extends EventTarget {
    #sections = [];

    postMessage({ type, data }) {
      if (type === SETUP) {
        this.#sections = data.docs.map(({ location, title, text }) => ({
          location,
          title: plain(title),
          text: plain(text),
        }));
        this.#reply({ type: READY });
      } else if (type === QUERY) {
        const items = byPage(this.#sections, search(this.#sections, data));
        this.#reply({ type: RESULT, data: { items } });
      }
    }

    #reply(data) {
      setTimeout(() => this.dispatchEvent(new MessageEvent("message", { data })));
    }
  };
})();
