// HikariCP's side of cases/recovery.lua: see prober.lua. Arguments: the log's path and the two ports.
import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import java.io.FileOutputStream;
import java.io.PrintStream;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.Locale;

public class Prober {
    public static void main(String[] args) throws Exception {
        HikariConfig config = new HikariConfig();
        // socketTimeout is what HikariCP's notes on rapid recovery ask for.
        config.setJdbcUrl(String.format("jdbc:postgresql://127.0.0.1:%s,127.0.0.1:%s/postgres?user=postgres"
            + "&targetServerType=primary&hostRecheckSeconds=1&sslmode=disable&socketTimeout=1", args[1], args[2]));
        config.setMinimumIdle(4);
        config.setConnectionTimeout(1000);
        config.setValidationTimeout(250);
        try (HikariDataSource pool = new HikariDataSource(config);
             PrintStream log = new PrintStream(new FileOutputStream(args[0]), true)) {
            for (long last = System.nanoTime() + 120_000_000_000L; System.nanoTime() < last; Thread.sleep(10)) {
                long started = System.nanoTime();
                int ok = 1;
                try (Connection connection = pool.getConnection()) {
                    connection.createStatement().execute("insert into probes default values");
                } catch (SQLException failure) {
                    ok = 0;
                }
                log.println(String.format(Locale.ROOT, "%.6f %.6f %d", started / 1e9, System.nanoTime() / 1e9, ok));
            }
        }
    }
}
