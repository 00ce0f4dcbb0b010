// Many threads on one HikariCP pool, with pgJDBC. It takes the same input as pool_threads.c, with a JDBC URL.

import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import java.sql.Connection;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.util.Arrays;
import java.util.Locale;
import java.util.Scanner;
import java.util.concurrent.Phaser;
import java.util.concurrent.ThreadLocalRandom;
import java.util.stream.LongStream;

public class PoolThreads {
    enum Phase { SETTLING, MEASURING, STOPPED }

    static final long SETTLE_MILLISECONDS = 200;

    static volatile Phase phase;
    static HikariDataSource pool;
    static String sql;
    static int rowCount;

    static class Client extends Thread {
        final boolean queries;
        final Phaser allStarted;
        final LongStream.Builder latencies = LongStream.builder();
        long count, wrong;

        Client(boolean queries, Phaser allStarted) {
            this.queries = queries;
            this.allStarted = allStarted;
        }

        @Override
        public void run() {
            allStarted.arriveAndAwaitAdvance();
            try {
                count = queries ? query() : acquireAndRelease();
            } catch (SQLException failure) {
                failure.printStackTrace();
                wrong++;
            }
        }

        long acquireAndRelease() throws SQLException {
            long done = 0;
            while (phase != Phase.STOPPED) {
                pool.getConnection().close();
                done += phase == Phase.MEASURING ? 1 : 0;
            }
            return done;
        }

        long query() throws SQLException {
            long done = 0;
            while (phase != Phase.STOPPED) {
                long started = System.nanoTime();
                wrong += lookUp(1 + ThreadLocalRandom.current().nextInt(rowCount)) ? 0 : 1;
                if (phase != Phase.SETTLING) {
                    latencies.add(System.nanoTime() - started);
                }
                done += phase == Phase.MEASURING ? 1 : 0;
            }
            return done;
        }
    }

    // pgJDBC keeps the statement prepared on the server from its fifth use on a connection.
    static boolean lookUp(int id) throws SQLException {
        try (Connection connection = pool.getConnection();
             PreparedStatement statement = connection.prepareStatement(sql)) {
            statement.setInt(1, id);
            try (ResultSet rows = statement.executeQuery()) {
                return rows.next() && rows.getInt(3) == id * 7 % 1000;
            }
        }
    }

    // A pool of fixed size, as HikariCP's documentation recommends.
    static void openPool(String url, int size) throws InterruptedException {
        if (pool != null && pool.getMaximumPoolSize() == size) {
            return;
        } else if (pool != null) {
            pool.close();
        }
        HikariConfig config = new HikariConfig();
        config.setJdbcUrl(url);
        config.setMaximumPoolSize(size);
        pool = new HikariDataSource(config);
        while (pool.getHikariPoolMXBean().getTotalConnections() < size) {
            Thread.sleep(5);
        }
    }

    static long cpuNanoseconds() {
        return ProcessHandle.current().info().totalCpuDuration().orElseThrow().toNanos();
    }

    static void run(boolean queries, int threads, double seconds) throws InterruptedException {
        phase = Phase.SETTLING;
        Phaser allStarted = new Phaser(threads + 1);
        Client[] clients = new Client[threads];
        for (int i = 0; i < threads; i++) {
            clients[i] = new Client(queries, allStarted);
            clients[i].start();
        }
        allStarted.arriveAndAwaitAdvance();
        Thread.sleep(SETTLE_MILLISECONDS);
        long cpu = cpuNanoseconds();
        long started = System.nanoTime();
        phase = Phase.MEASURING;
        Thread.sleep((long) (seconds * 1000));
        phase = Phase.STOPPED;
        seconds = (System.nanoTime() - started) / 1e9;
        cpu = cpuNanoseconds() - cpu;

        long count = 0, wrong = 0;
        for (Client client : clients) {
            client.join();
            count += client.count;
            wrong += client.wrong;
        }
        long[] times = Arrays.stream(clients).flatMapToLong(client -> client.latencies.build()).sorted().toArray();
        String line = String.format(Locale.ROOT, "count=%d seconds=%g wrong=%d cpu=%g", count, seconds, wrong, cpu / 1e9);
        if (times.length > 0) {
            line += String.format(Locale.ROOT, " p50=%g p99=%g slowest=%g", times[times.length / 2] / 1e9,
                times[(int) (times.length * 99L / 100)] / 1e9, times[times.length - 1] / 1e9);
        }
        System.out.println(line);
    }

    public static void main(String[] arguments) throws InterruptedException {
        sql = arguments[1].replace("$1", "?");
        rowCount = Integer.parseInt(arguments[2]);
        for (Scanner input = new Scanner(System.in); input.hasNextLine();) {
            String[] words = input.nextLine().split(" ");
            openPool(arguments[0], Integer.parseInt(words[2]));
            run(words[0].equals("query"), Integer.parseInt(words[1]), Double.parseDouble(words[3]));
        }
    }
}
